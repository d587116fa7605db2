# Step 5: exponential lifetimes, and why a prediction must carry the doubt about the rate. The data are made up.
title: How long does a pump seal last?
data:
  months: [14, 3, 27, 9, 41, 6]
prior:
  rate: Gamma(2, rate=30)  # worth two failures in 30 months
likelihood:
  months: Exponential(rate=rate)
queries:
  failure_rate: posterior(rate)
  mean_life: posterior(1 / rate)
  next_seal: predictive(months)
  # Taking the best-fitting rate as certain makes a long life look rarer than it is.
  five_years: P(predictive(months) > 60)
  five_years_plug_in: P(plug_in(months) > 60)
