# Pool the estimates of several studies, with random effects.
# meta-analysis.csv is made up. Each row has a study's estimate and its standard error.
title: What do the studies say together?
data: meta-analysis.csv
prior:
  # These scales suit log odds ratios and standardised differences. Change them for other units.
  mu: Normal(0, sd=2)  # the average effect
  tau: HalfNormal(sd=0.5)  # how much the true effects differ between studies
  effect[study]: Normal(mu, sd=tau)
  next_effect: Normal(mu, sd=tau)  # the true effect in a study yet to be run
likelihood:
  estimate: Normal(effect[study], sd=se)
queries:
  average_effect: posterior(mu)
  positive: P(mu > 0)
  heterogeneity: posterior(tau)
  each_study: posterior(effect)
  next_study: interval(next_effect)
