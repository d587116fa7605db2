# Events over time or distance: incidents, defects, arrivals.
# rates.csv is made up. Each row has a count and the exposure that it was counted over.
title: Incidents at each site
data: rates.csv
prior:
  rate[site]: Gamma(1, rate=1)  # worth one incident in one month
likelihood:
  incidents: Poisson(rate[site] * months)
queries:
  per_month: posterior(rate)
  safest: best(rate, goal=min)
  next_year: predictive(incidents, months=12)
