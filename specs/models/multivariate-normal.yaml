# Two measurements on each part, with unknown means and covariance. The data are made up.
title: Length and width of a stamped part
data:
  length: [40.2, 39.6, 40.9, 40.4, 39.1, 40.0, 41.1, 39.8, 40.6, 39.5]
  width: [20.3, 19.7, 20.4, 20.0, 19.5, 20.2, 20.7, 19.6, 20.1, 19.9]
define:
  size: [length, width]  # a vector for each row
prior:
  Sigma: InverseWishart(4, [[0.25, 0], [0, 0.25]])
  mu: MultivariateNormal([40, 20], cov=Sigma)
likelihood:
  size: MultivariateNormal(mu, cov=Sigma)
queries:
  means: posterior(mu)
  covariance: mean(Sigma)
  correlation: interval(Sigma[1, 2] / sqrt(Sigma[1, 1] * Sigma[2, 2]))
