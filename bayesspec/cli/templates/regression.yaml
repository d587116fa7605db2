# A linear regression, with predictions.
# regression.csv is made up. To add a predictor, give it a prior and add its term to the likelihood.
title: What sets the rent?
data: regression.csv
prior:
  # These priors say nothing, so they suit any units. Normal(0, sd=10) is one that says something.
  intercept: Flat()
  per_m2: Flat()
  per_km: Flat()
  sigma: LogFlat()
likelihood:
  # For a column of labels, such as `district`, put intercept[district] in place of intercept, here and above.
  rent: Normal(intercept + per_m2 * area + per_km * distance, sd=sigma)
queries:
  area_effect: posterior(per_m2)
  distance_effect: posterior(per_km)
  scatter: posterior(sigma)
  one_flat: predictive(rent, area=70, distance=3)
  outliers: check(rent, statistic=max)  # a p-value near 0 or 1 means that the model misses something
