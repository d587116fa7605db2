# Step 11: a normal sample with both mean and spread unknown. The sample is made up.
# Under these improper priors the credible interval is the t interval.
title: Reaction times
data:
  ms: summary(n=15, mean=262, sd=31)
prior:
  mu: Flat()
  sigma: LogFlat()
likelihood:
  ms: Normal(mu, sd=sigma)
queries:
  average: posterior(mu)
  spread: posterior(sigma)
  t_interval: classical(mu)
  next_person: interval(predictive(ms))
