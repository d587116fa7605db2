# Which variant converts better, and by how much?
# ab-test.csv is made up. It has a row for each variant; a row for each variant and day works as well.
# For your own file, change the column names and the labels below. Put a name with spaces in backticks: `Test group`.
title: Does B convert better than A?
data: ab-test.csv
prior:
  rate[variant]: Beta(1, 1)  # one unknown rate for each label in the column `variant`
likelihood:
  # With a row for each visitor, write `converted: Bernoulli(rate[variant])`.
  conversions: Binomial(visitors, rate[variant])
queries:
  rates: posterior(rate)
  b_wins: P(rate["B"] > rate["A"])  # "A" and "B" are labels in the data
  lift: interval(rate["B"] / rate["A"] - 1)
  choice: best(rate)  # for any number of variants, with what choosing each is expected to cost
