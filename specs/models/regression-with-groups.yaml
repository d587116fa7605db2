# A regression with an intercept for each level and a conjugate prior. The data are made up.
title: Yield by variety and fertiliser
data:
  variety: [early, early, early, early, late, late, late, late, tall, tall, tall, tall]
  nitrogen: [0, 40, 80, 120, 0, 40, 80, 120, 0, 40, 80, 120]
  tonnes: [4.1, 4.9, 5.3, 6.4, 4.8, 5.9, 6.2, 7.0, 3.9, 4.4, 5.5, 5.8]
prior:
  variance: InverseGamma(2, 0.1)
  base[variety]: Normal(4, var=25 * variance)
  gain: Normal(0, var=0.01 * variance)
likelihood:
  tonnes: Normal(base[variety] + gain * nitrogen, var=variance)
queries:
  per_100_kg: posterior(100 * gain)
  late_over_early: posterior(base["late"] - base["early"])
  at_100_kg: predictive(tonnes, nitrogen=100)  # variety is not set, so each gets a row
