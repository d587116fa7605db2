# A first course, step 1: prior, likelihood, posterior. The tosses are made up.
# A beta prior and Bernoulli data give a beta posterior: add the heads to alpha and the tails to beta.
title: Twelve tosses of a bent coin
data:
  heads: [1, 0, 1, 1, 1, 0, 1, 1, 0, 1, 1, 1]
prior:
  p: Beta(2, 2)  # as if one head and one tail had already been added to a flat prior
likelihood:
  heads: Bernoulli(p)
queries:
  belief: posterior(p)
  favours_heads: P(p > 0.5)
  next_toss: P(predictive(heads) == 1)
  next_ten: predictive(heads, repeat=10)
  learning: trajectory(p, every=3)  # the belief after every third toss
