# A prior from a range: "90% sure that between 60% and 85% of the seeds will sprout". The counts are made up.
title: Germination of a batch of seed
data:
  sprouted: 26
prior:
  p: Elicit(Beta, lower=0.6, upper=0.85, mass=0.9)
likelihood:
  sprouted: Binomial(40, p)
queries:
  before: interval(prior(p), level=0.9)
  expected: prior_predictive(sprouted)  # is this what you would have bet on?
  now: posterior(p)
