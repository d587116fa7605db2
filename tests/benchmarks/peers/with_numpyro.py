"""python with_numpyro.py MODEL, in a directory that holds data.json."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from chain_summary import print_summary
from numpyro import deterministic, sample
from numpyro.infer import MCMC, NUTS


def pooled_rates(n, y):
    mu, kappa = sample("mu", dist.Beta(1, 1)), sample("kappa", dist.Gamma(2, 0.05))
    rate = sample("rate", dist.Beta(mu * kappa, (1 - mu) * kappa).expand([len(y)]))
    sample("y", dist.Binomial(n, rate), obs=y)


def eight_schools(y, se):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    theta = deterministic("theta", mu + tau * sample("z", dist.Normal().expand([len(y)])))
    sample("y", dist.Normal(theta, se), obs=y)


def logistic(x, y):
    b = sample("b", dist.Normal(0, 2.5).expand([x.shape[1]]))
    sample("y", dist.Bernoulli(logits=x @ b), obs=y)


def random_effects(x, n, y):
    b, sigma = sample("b", dist.Normal(0, 2.5).expand([x.shape[1]])), sample("sigma", dist.Uniform(0, 10))
    effect = deterministic("effect", sigma * sample("z", dist.Normal().expand([len(y)])))
    sample("y", dist.Binomial(n, logits=x @ b + effect), obs=y)


numpyro.set_host_device_count(4)
data = {name: np.array(value) for name, value in json.loads(Path("data.json").read_text()).items() if name.islower()}
mcmc = MCMC(NUTS(globals()[sys.argv[1]]), num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False)
mcmc.run(jax.random.key(1), **data)
print_summary([np.asarray(draws) for name, draws in mcmc.get_samples(group_by_chain=True).items() if name != "z"])
