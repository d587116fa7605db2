# Logistic regression. Two unknowns are integrated numerically, and more than three are sampled. The data are made up.
title: Load and the breaking of cable ties
data:
  newtons: [160, 180, 200, 220, 240, 260]
  tested: [20, 20, 20, 20, 20, 20]
  broke: [1, 2, 7, 12, 16, 19]
prior:
  a: Normal(0, sd=2.5)
  b: Normal(0, sd=2.5)
likelihood:
  broke: Binomial(tested, inv_logit(a + b * (newtons - 200) / 20))
queries:
  slope: posterior(b)
  half_break_at: interval(200 - 20 * a / b)
  breaks_at_170: P(predictive(broke, newtons=170, tested=1) == 1)
