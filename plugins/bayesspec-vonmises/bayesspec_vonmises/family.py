"""The conjugate family for the mean direction of von Mises data."""

import math

import numpy as np

from bayesspec.plugin import Aggregate, Family, Row, Statistics, Term, cos, exp, log, sin, total, where
from bayesspec_vonmises.distributions import CompoundVonMises, VonMises

# Together these give log I0 an error of about 1e-14.
_MIN_ASYMPTOTIC_ARGUMENT = 25
_MIDPOINT_NODE_COUNT = 24
_ASYMPTOTIC_TERM_COUNT = 15


class MeanDirection(Family):
    """Von Mises prior on `mu`. The prior and each row are vectors of length `kappa`; the posterior is their sum."""

    name = "von Mises-von Mises"
    prior = VonMises
    likelihood = VonMises
    slot = "mu"

    def statistics(self, row: Row) -> dict[str, Aggregate]:
        return {"x": total(row.kappa * cos(row.y)), "y": total(row.kappa * sin(row.y))}

    def update(self, prior: VonMises, s: Statistics) -> VonMises:
        x = prior.kappa * np.cos(prior.mu) + s.x
        y = prior.kappa * np.sin(prior.mu) + s.y
        return VonMises(np.arctan2(y, x), np.hypot(x, y))

    def log_likelihood(self, theta: np.ndarray, s: Statistics) -> np.ndarray:
        return s.x * np.cos(theta) + s.y * np.sin(theta)

    def constant(self, row: Row) -> Term:
        return -math.log(2 * math.pi) - build_log_bessel_i0(row.kappa)

    def predictive(self, posterior: VonMises, row: Row) -> CompoundVonMises:
        return CompoundVonMises(posterior.mu, posterior.kappa, row.kappa)

    def flat(self) -> VonMises:
        return VonMises(0.0, 0.0)


def build_log_bessel_i0(x: Term) -> Term:
    """Build an expression for log I0(`x`), accurate to 1e-14, from functions that every database has.

    Small `x` uses the midpoint rule for the mean of exp(x cos t), and large `x` the asymptotic series.
    """
    angles = [(i + 0.5) * math.pi / _MIDPOINT_NODE_COUNT for i in range(_MIDPOINT_NODE_COUNT)]
    midpoint_mean = sum(exp(x * (math.cos(angle) - 1)) for angle in angles) / _MIDPOINT_NODE_COUNT
    series = sum(math.comb(2 * k, k) ** 2 * math.factorial(k) / 32**k * x**-k for k in range(_ASYMPTOTIC_TERM_COUNT))
    return x + where(x < _MIN_ASYMPTOTIC_ARGUMENT, log(midpoint_mean), log(series) - log(2 * math.pi * x) / 2)
