# Step 10: an unknown for each level of a column, read from a CSV file. The visits are made up.
title: Conversion by variant
data: visits.csv
prior:
  rate[variant]: Beta(1, 1)
likelihood:
  converted: Bernoulli(rate[variant])
queries:
  rates: posterior(rate)
  difference: posterior(rate["B"] - rate["A"])
  b_is_better: P(rate["B"] > rate["A"])
