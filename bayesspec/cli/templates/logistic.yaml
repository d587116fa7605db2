# A regression for a yes-or-no outcome.
# logistic.csv is made up. To add a predictor, give it a prior and add its term to the likelihood.
title: Who cancels their subscription?
data: logistic.csv
define:
  tenure: (months - mean(months)) / sd(months)  # standardised, so that the prior's scale suits it
  odds_ratio: exp(b_complained)
prior:
  intercept: Normal(0, sd=2.5)
  b_tenure: Normal(0, sd=1.5)
  b_complained: Normal(0, sd=1.5)
likelihood:
  cancelled: Bernoulli(inv_logit(intercept + b_tenure * tenure + b_complained * complained))
queries:
  tenure_effect: posterior(b_tenure)
  complaint_odds_ratio: interval(odds_ratio)
  one_customer: P(predictive(cancelled, months=6, complained=1) == 1)
