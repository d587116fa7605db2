# A measurement in two groups, in place of a t test.
# two-means.csv is made up. It has a row for each measurement.
title: Is the new process faster?
data: two-means.csv
prior:
  # These priors say nothing, so they suit any units. Each group needs at least four rows.
  mu[process]: Flat()
  sigma[process]: LogFlat()
likelihood:
  minutes: Normal(mu[process], sd=sigma[process])
queries:
  means: posterior(mu)
  difference: posterior(mu["new"] - mu["old"])
  faster: P(mu["new"] < mu["old"])
  saves_two_minutes: P(mu["old"] - mu["new"] > 2)
