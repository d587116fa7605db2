"""14 heads in 20 with conjugate-models: the mean, the interval, and P(p > 0.5)."""

from conjugate.distributions import Beta
from conjugate.models import binomial_beta

posterior = binomial_beta(n=20, x=14, prior=Beta(1, 1)).dist
print(posterior.mean(), posterior.interval(0.95), posterior.sf(0.5))
