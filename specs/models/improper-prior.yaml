# An improper prior gives a posterior once the data make it proper, but never an evidence. The counts are made up.
title: Leaks in a pipeline
data:
  leaks: [2, 0, 3]
  km: [120, 45, 160]
prior:
  per_km: Gamma(0.5, rate=0)  # Jeffreys's prior for a Poisson rate
likelihood:
  leaks: Poisson(per_km * km)
queries:
  per_100_km: posterior(100 * per_km)
  confidence: classical(100 * per_km)
