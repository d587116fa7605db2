# A random-effects meta-analysis from each trial's counts. The trials are made up.
title: Infections after surgery, in six trials of a dressing
data:
  trial: [T1, T2, T3, T4, T5, T6]
  a: [12, 30, 8, 45, 17, 21]  # infections with the dressing
  n1: [150, 410, 90, 620, 200, 260]
  c: [22, 41, 9, 78, 15, 40]  # infections without it
  n0: [148, 405, 92, 615, 198, 255]
define:
  log_or: log(a / (n1 - a)) - log(c / (n0 - c))
  se: sqrt(1 / a + 1 / (n1 - a) + 1 / c + 1 / (n0 - c))
prior:
  mu: Normal(0, sd=2)
  tau: HalfNormal(sd=0.5)
  theta[trial]: Normal(mu, sd=tau)
  theta_new: Normal(mu, sd=tau)  # the true effect in a trial yet to be run
likelihood:
  log_or: Normal(theta[trial], sd=se)
queries:
  pooled: posterior(mu)
  odds_ratio: interval(exp(mu))
  in_each_trial: interval(exp(theta))
  helps_in_a_new_trial: P(theta_new < 0)
