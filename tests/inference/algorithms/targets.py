"""Log densities for testing quadrature and sampling: textbook posteriors, and shapes with known integrals."""

import numpy as np
from scipy import special

from bayesspec.inference.target_density import TargetDensity

REAL = (-1e150, 1e150)
LOG = (-300, 300)
LOGIT = (-300, 36)
log_expit = special.log_expit


class CountingFunction:
    def __init__(self, function):
        self.function = function
        self.point_count = 0
        self.call_count = 0

    def __call__(self, u):
        self.point_count = self.point_count + len(u)
        self.call_count = self.call_count + 1
        return np.concatenate([self.function(u[i : i + 2000]) for i in range(0, len(u), 2000)])


def build_target(log_density, bounds, center=0.0, scale=3.0, seed=0):
    starts = center + scale * np.random.default_rng(seed).standard_normal((300, len(bounds)))
    return TargetDensity(
        CountingFunction(log_density), starts, np.array(bounds, float).T, [f"x{i}" for i in range(len(bounds))]
    )


def normal_log_density(x, mean=0.0, sd=1.0):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd) - 0.5 * np.log(2 * np.pi)


def build_gaussian(mean, scale_factor):
    inverse = np.linalg.inv(scale_factor)
    log_volume = np.linalg.slogdet(scale_factor)[1]
    return lambda u: normal_log_density((u - mean) @ inverse.T).sum(axis=1) - log_volume


def build_mixture(components, weights):
    return lambda u: np.logaddexp.reduce(
        [np.log(w) + component(u) for component, w in zip(components, weights, strict=True)]
    )


def logit_beta_log_density(u, a, b):
    return a * log_expit(u) + b * log_expit(-u) - special.betaln(a, b)


def binomial_log_likelihood(successes, trials, eta):
    return (successes * eta - trials * np.logaddexp(0, eta)).sum(axis=-1)


def build_logistic(x, y, prior_sd=None, trials=1):
    def log_density(u):
        return binomial_log_likelihood(y, trials, u @ x.T) + (
            normal_log_density(u, 0, prior_sd).sum(axis=1) if prior_sd else 0
        )

    return build_target(log_density, [REAL] * x.shape[1], scale=prior_sd or 3)


def simulate_logistic(row_count, d, seed=0):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(row_count), rng.standard_normal((row_count, d - 1))])
    return build_logistic(x, rng.random(row_count) < special.expit(x @ rng.normal(0, 0.5, d)), 2.5)


def build_bioassay():
    return build_logistic(np.column_stack([np.ones(4), [-0.86, -0.3, -0.05, 0.73]]), np.array([0, 1, 3, 5]), trials=5)


def build_eight_schools(power):
    """(mu, log tau) with the schools integrated out, under the prior tau^(power - 1)."""
    y = np.array([28, 8, -3, 7, -1, 1, 18, 12])
    se = np.array([15, 10, 16, 11, 9, 11, 10, 18])
    return build_target(
        lambda u: normal_log_density(y, u[:, :1], np.hypot(se, np.exp(u[:, 1:]))).sum(axis=1) + power * u[:, 1],
        [REAL, LOG],
    )


def build_prevalence():
    def log_density(u):
        true_rate, sensitivity, specificity = special.expit(u.T)
        apparent = true_rate * sensitivity + (1 - true_rate) * (1 - specificity)
        prior = logit_beta_log_density(u, np.array([1, 45, 95]), np.array([1, 5, 5])).sum(axis=1)
        return prior + 63 * np.log(apparent) + 337 * np.log1p(-apparent)

    return build_target(log_density, [LOGIT] * 3, center=np.array([0, 2.2, 3]), scale=np.array([1.8, 0.5, 0.5]))


def build_pumps():
    t = np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5])
    x = np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22])

    def log_density(u):
        a = np.exp(u[:, :1])
        b = np.exp(u[:, 1:])
        log_likelihoods = special.gammaln(a + x) - special.gammaln(a) + a * np.log(b) - (a + x) * np.log(b + t)
        return log_likelihoods.sum(axis=1) + u @ [1, 0.1] - (a + b)[:, 0]

    return build_target(log_density, [LOG, LOG], center=np.array([0, -8]), scale=np.array([1, 10]))


def build_funnel(d, sd=3.0):
    return build_target(
        lambda u: (
            normal_log_density(u[:, 0], 0, sd) + normal_log_density(u[:, 1:], 0, np.exp(u[:, :1] / 2)).sum(axis=1)
        ),
        [LOG] + [REAL] * (d - 1),
    )


def build_separated_logistic(d, tie=False):
    """Logistic regression under flat priors, with the outcomes separated by dose; with a tie, only quasi-completely."""
    dose = np.array([1, 2, 2, 3, 4, 4, 4 if tie else 6, 6, 7, 8, 9, 9])
    age = [34, 51, 46, 29, 62, 40, 55, 31, 48, 37, 60, 43]
    smoker = [0, 1, 0, 1, 1, 1, 1, 0, 0, 1, 0, 1]
    return build_logistic(np.column_stack([np.ones(12), dose, age, smoker])[:, :d], np.arange(12) >= 6)


def build_unidentified_sum(d):
    """Only the sum of the first two coordinates is known."""
    return build_target(
        lambda u: normal_log_density(u[:, 0] + u[:, 1], 3, 0.2) + normal_log_density(u[:, 2:]).sum(axis=1), [REAL] * d
    )


def build_label_switching(k):
    """The means and log sds of k equally weighted normal components, which the data cannot tell apart."""
    y = np.random.default_rng(1).normal(np.repeat(5.0 * np.arange(k), 30))

    def log_density(u):
        log_likelihoods = np.logaddexp.reduce(normal_log_density(y, u.T[:k, :, None], np.exp(u.T[k:, :, None])), axis=0)
        return (
            log_likelihoods.sum(axis=1)
            + normal_log_density(u[:, :k], 5, 10).sum(axis=1)
            + normal_log_density(u[:, k:]).sum(axis=1)
        )

    return build_target(log_density, [REAL] * k + [LOG] * k, np.repeat([5, 0], k), np.repeat([10, 1], k))
