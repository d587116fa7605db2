# Step 6: a normal mean with a known spread. The weighings are made up.
# Precisions add, and the posterior mean weights the prior and the data by theirs.
title: Weighing a parcel five times
data:
  grams: [502.1, 498.7, 503.4, 501.2, 500.6]
prior:
  weight: Normal(500, sd=5)
likelihood:
  grams: Normal(weight, sd=2)  # the scale's maker states its sd
queries:
  true_weight: posterior(weight)
  over_the_limit: P(weight > 500)
  next_reading: predictive(grams)
  z_interval: classical(weight)
