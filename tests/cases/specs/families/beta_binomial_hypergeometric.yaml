# A beta-binomial prior on a count, sampled without replacement. Values: likelihood x prior, summed directly.
title: How many of the 200 parts in the crate are faulty?
data:
  found: 3
prior:
  faulty: BetaBinomial(200, 1, 9)
likelihood:
  found: Hypergeometric(population=200, successes=faulty, draws=25)
queries:
  post: posterior(faulty)
  range90: interval(faulty, level=0.9)
  fewer_than_found: P(faulty < 3)
  over_thirty: P(faulty > 30)
  clean_second_sample: P(predictive(found) == 0)
  z: evidence()

#= post.mean 23.0
#= post.sd 10.1653004547
#= post.median 22
#= post.lower 7
#= post.upper 46
# The values 18 and 19 are exactly as probable as each other, and a tie goes to the smaller.
#= post.mode 18
#= range90.lower 9
#= range90.upper 42
#= range90.mass 0.913853186339
#= fewer_than_found.value 0
#= over_thirty.value 0.212504942843
#= clean_second_sample.value 0.0837505983094 abs 1e-6
#= z.log_evidence -2.19294274489
