"""The language's distributions and functions on scipy.stats, so that Python can evaluate a spec's expressions."""

import re

import numpy as np
from scipy import special, stats


class ScipyDistribution:
    """A scipy distribution with its arguments. Freezing one would cost more than most of its uses."""

    atoms = ()
    proper = True

    def __init__(self, family, *shapes, **location_scale):
        self.family = family
        self.shapes = shapes
        self.location_scale = location_scale
        self.discrete = isinstance(family, stats.rv_discrete)

    def _call_method(self, method, *first, **options):
        return getattr(self.family, method)(*first, *self.shapes, **self.location_scale, **options)

    def log_density(self, x):
        return self._call_method("logpmf" if self.discrete else "logpdf", x)

    def cdf(self, x):
        return self._call_method("cdf", np.floor(x) if self.discrete else x)

    def sf(self, x):
        return self._call_method("sf", x)

    def moments(self):
        return self._call_method("stats", moments="mv")

    def support(self):
        return self._call_method("support")

    def landmarks(self):
        """Where the density may jump, bend or peak."""
        return [*self.support(), self._call_method("ppf", 0.5)]

    def draw(self, size, rng):
        return self._call_method("rvs", size=size, random_state=rng)


class Improper(ScipyDistribution):
    proper = discrete = False

    def __init__(self, log_kernel, lower, upper):
        self.log_kernel = log_kernel
        self.bounds = (lower, upper)

    def log_density(self, x):
        return np.where((x >= self.bounds[0]) & (x <= self.bounds[1]), self.log_kernel(x), -np.inf)

    def support(self):
        return self.bounds

    landmarks = support


class Point(Improper):
    """Its density is that of its continuous part, which is nothing."""

    proper = True

    def __init__(self, value):
        super().__init__(lambda x: -np.inf, value, value)
        self.atoms = ((value, 1.0),)


class Truncated(ScipyDistribution):
    def __init__(self, base, lower=-np.inf, upper=np.inf):
        self.base = base
        self.discrete = base.discrete
        self.lower = np.maximum(lower, base.support()[0])
        self.upper = np.minimum(upper, base.support()[1])
        below = self.lower - base.discrete
        from_above = base.sf(below) - base.sf(self.upper)
        self.mass = np.where(base.cdf(below) > 0.5, from_above, base.cdf(self.upper) - base.cdf(below))

    def log_density(self, x):
        inside = (x >= self.lower) & (x <= self.upper) & (self.mass > 0)
        return np.where(inside, self.base.log_density(x) - np.log(self.mass), -np.inf)

    def support(self):
        return self.lower, self.upper

    def landmarks(self):
        return [*self.support(), *self.base.landmarks()]


class Mixture(ScipyDistribution):
    def __init__(self, components, weights):
        self.components = [
            (component, weight / sum(weights)) for component, weight in zip(components, weights, strict=True)
        ]
        self.discrete = all(component.discrete for component in components)
        self.atoms = [
            (value, mass * weight) for component, weight in self.components for value, mass in component.atoms
        ]

    def log_density(self, x):
        joint = [np.log(weight) + component.log_density(x) for component, weight in self.components]
        return np.logaddexp.reduce(np.broadcast_arrays(*joint))

    def cdf(self, x):
        return sum(weight * component.cdf(x) for component, weight in self.components)

    def moments(self):
        component_moments = [(weight, *component.moments()) for component, weight in self.components]
        mean = sum(weight * component_mean for weight, component_mean, _ in component_moments)
        return mean, sum(
            weight * (variance + (component_mean - mean) ** 2) for weight, component_mean, variance in component_moments
        )

    def support(self):
        lower, upper = zip(*(component.support() for component, _ in self.components), strict=True)
        return min(lower), max(upper)

    def landmarks(self):
        return [landmark for component, _ in self.components for landmark in component.landmarks()]

    def draw(self, size, rng):
        first, second = self.components
        return np.where(rng.random(size) < first[1], first[0].draw(size, rng), second[0].draw(size, rng))


class Censored:
    def __init__(self, base, right=0, left=0):
        self.base = base
        self.right = right
        self.left = left

    def log_density(self, x):
        log_tail = np.where(self.right, self.base._call_method("logsf", x), self.base._call_method("logcdf", x))
        return np.where(np.logical_or(self.right, self.left), log_tail, self.base.log_density(x))

    def draw(self, size, rng):
        return self.base.draw(size, rng)


def _to_sd(sd=None, var=None, precision=None):
    return sd if sd is not None else var**0.5 if var is not None else precision**-0.5


def _build_gamma(shape, rate=None, scale=None):
    if np.ndim(rate) == 0 and rate == 0:
        return Improper(lambda x: (shape - 1) * np.log(x), 0.0, np.inf)
    return ScipyDistribution(stats.gamma, shape, scale=1 / rate if scale is None else scale)


def _build_beta(alpha, beta):
    if np.ndim(alpha) == 0 and alpha == 0:
        return Improper(lambda x: -np.log(x) + (beta - 1) * np.log1p(-x), 0.0, 1.0)
    return ScipyDistribution(stats.beta, alpha, beta)


def _build_weibull(shape, scale=None, rate=None):
    return ScipyDistribution(stats.weibull_min, shape, scale=rate ** (-1 / shape) if scale is None else scale)


NAMES = {
    "Normal": lambda mean, **scale_argument: ScipyDistribution(stats.norm, loc=mean, scale=_to_sd(**scale_argument)),
    "StudentT": lambda df, loc, scale: ScipyDistribution(stats.t, df, loc=loc, scale=scale),
    "Cauchy": lambda loc, scale: ScipyDistribution(stats.cauchy, loc=loc, scale=scale),
    "Laplace": lambda loc, scale: ScipyDistribution(stats.laplace_asymmetric, 1.0, loc=loc, scale=scale),
    "Uniform": lambda lower, upper: ScipyDistribution(stats.uniform, loc=lower, scale=upper - lower),
    "Gamma": _build_gamma,
    "Exponential": lambda **scale_argument: _build_gamma(1.0, **scale_argument),
    "InverseGamma": lambda shape, scale: ScipyDistribution(stats.invgamma, shape, scale=scale),
    "LogNormal": lambda mu, **scale_argument: ScipyDistribution(
        stats.lognorm, _to_sd(**scale_argument), scale=np.exp(mu)
    ),
    "Weibull": _build_weibull,
    "HalfNormal": lambda **scale_argument: ScipyDistribution(stats.halfnorm, scale=_to_sd(**scale_argument)),
    "HalfCauchy": lambda scale: ScipyDistribution(stats.halfcauchy, scale=scale),
    "Pareto": lambda shape, scale: ScipyDistribution(stats.pareto, shape, scale=scale),
    "Lomax": lambda shape, scale: ScipyDistribution(stats.lomax, shape, scale=scale),
    "Beta": _build_beta,
    "Bernoulli": lambda p: ScipyDistribution(stats.binom, 1, p),
    "Binomial": lambda n, p: ScipyDistribution(stats.binom, n, p),
    "Poisson": lambda rate: ScipyDistribution(stats.poisson, rate),
    "ShiftedPoisson": lambda rate, shift: ScipyDistribution(stats.poisson, rate, loc=shift),
    "Geometric": lambda p: ScipyDistribution(stats.nbinom, 1, p),
    "NegativeBinomial": lambda r, p: ScipyDistribution(stats.nbinom, r, p),
    "BetaBinomial": lambda n, alpha, beta: ScipyDistribution(stats.betabinom, n, alpha, beta),
    "Hypergeometric": lambda population, successes, draws: ScipyDistribution(
        stats.hypergeom, population, successes, draws
    ),
    "DiscreteUniform": lambda lower, upper: ScipyDistribution(stats.randint, lower, upper + 1),
    "Flat": lambda lower=-np.inf, upper=np.inf: Improper(lambda x: 0.0, lower, upper),
    "LogFlat": lambda: _build_gamma(0, rate=0),
    **{distribution_class.__name__: distribution_class for distribution_class in (Point, Truncated, Mixture, Censored)},
    **{name: getattr(np, name) for name in ("exp", "log", "log1p", "sqrt", "abs", "where")},
    "inv_logit": special.expit,
    "normal_cdf": special.ndtr,
}


def evaluate_text(text, values):
    """The generator writes only expressions that mean the same in Python, once `^` is `**`."""
    return eval(text.replace("^", "**"), NAMES, values)


def find_identifiers(text):
    return set(re.findall(r"\b[a-z]\w*\b(?!=[^=])", re.sub(r'".*?"', "", text)))
