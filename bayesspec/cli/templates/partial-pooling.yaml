# Rates for many small groups, each pulled towards the rest.
# partial-pooling.csv is made up. It has a row for each group.
title: Which shops really have more returns?
data: partial-pooling.csv
prior:
  overall: Beta(1, 1)
  likeness: LogNormal(log(50), sd=1.5)  # how many orders the overall rate is worth to each shop
  rate[shop]: Beta(overall * likeness, (1 - overall) * likeness)
likelihood:
  returns: Binomial(orders, rate[shop])
queries:
  overall_rate: posterior(overall)
  rates: posterior(rate)
  above_15_percent: P(rate > 0.15)
