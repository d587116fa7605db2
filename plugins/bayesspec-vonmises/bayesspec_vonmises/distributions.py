"""Distributions of an angle in radians from -pi to pi. The core computes their tails, quantiles and moments."""

import numpy as np
from scipy.special import i0e

from bayesspec.plugin import NON_NEGATIVE, REAL, Distribution, Domain, Parameter

ANGLE = Domain("an angle in radians from -pi to pi", -np.pi, np.pi, lower_open=False, upper_open=False)


def _wrap_angle(angle: np.ndarray) -> np.ndarray:
    """Reduce `angle`, in radians, to the interval from -pi to pi."""
    return angle - 2 * np.pi * np.round(angle / (2 * np.pi))


class Circular(Distribution):
    """Base class for a unimodal density on the circle that is symmetric about the direction `mu`."""

    domain = ANGLE
    separable = True
    mu: np.ndarray

    def _compute_log_density(self, haversine: np.ndarray) -> np.ndarray:
        """Return the log density at an angle d from `mu`, given `haversine` = sin(d / 2)^2.

        Unlike cos(d), the haversine keeps its relative precision for small d.
        """
        raise NotImplementedError

    def _compute_concentration(self) -> np.ndarray:
        """Return approximately 1 / variance, which is 0 for the uniform distribution."""
        raise NotImplementedError

    def log_density(self, x: np.ndarray) -> np.ndarray:
        haversine = np.sin((x - self.mu) / 2) ** 2
        log_density = np.where(np.abs(x) > np.pi, -np.inf, self._compute_log_density(haversine))
        return np.where(self.valid, log_density, np.nan)

    def mode(self) -> np.ndarray:
        return np.where(self._compute_concentration() > 0, _wrap_angle(self.mu), np.nan)

    def rough(self) -> tuple[np.ndarray, np.ndarray]:
        location, scale = np.broadcast_arrays(_wrap_angle(self.mu), (1 + self._compute_concentration()) ** -0.5)
        return location, scale

    def landmarks(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the locations and scales of the mode and of the opposite bound, where the peak wraps around."""
        location, scale = self.rough()
        opposite_bound = np.where(location > 0, -np.pi, np.pi)
        return np.stack([location, opposite_bound]), np.stack([scale, scale])


class VonMises(Circular):
    """The von Mises distribution, with density ``exp(kappa cos(x - mu)) / (2 pi I0(kappa))``."""

    parameters = (Parameter("mu", REAL), Parameter("kappa", NON_NEGATIVE))
    kappa: np.ndarray

    def _compute_log_density(self, haversine: np.ndarray) -> np.ndarray:
        return -2 * self.kappa * haversine - np.log(2 * np.pi * i0e(self.kappa))

    def _compute_concentration(self) -> np.ndarray:
        return self.kappa

    def draw(self, rng: np.random.Generator, size: int | tuple[int, ...]) -> np.ndarray:
        deviations = rng.vonmises(0.0, np.fmax(self.kappa, 0), size)
        return np.where(self.valid, _wrap_angle(self.mu + deviations), np.nan)


class CompoundVonMises(Circular):
    """A `VonMises(direction, kappa)` whose direction is `VonMises(mu, mu_kappa)`."""

    parameters = (Parameter("mu", REAL), Parameter("mu_kappa", NON_NEGATIVE), Parameter("kappa", NON_NEGATIVE))
    mu_kappa: np.ndarray
    kappa: np.ndarray

    def _compute_log_density(self, haversine: np.ndarray) -> np.ndarray:
        # I0(r) / (2 pi I0(a) I0(b)), where r is the length of the sum of vectors of lengths a and b at that angle.
        a = self.mu_kappa
        b = self.kappa
        r = np.sqrt((a - b) ** 2 + 4 * a * b * (1 - haversine))
        # i0e omits the factor exp(r - a - b). This form of a + b - r avoids cancellation.
        scaling_exponent = np.where(a + b > 0, 4 * a * b * haversine / (a + b + r), 0.0)
        return np.log(i0e(r) / (2 * np.pi * i0e(a) * i0e(b))) - scaling_exponent

    def _compute_concentration(self) -> np.ndarray:
        return 1 / (1 / self.mu_kappa + 1 / self.kappa)

    def draw(self, rng: np.random.Generator, size: int | tuple[int, ...]) -> np.ndarray:
        directions = VonMises(self.mu, self.mu_kappa).draw(rng, size)
        return VonMises(directions, self.kappa).draw(rng, size)
