"""The built-in distributions, and the protocol that plugins' distributions implement."""

from bayesspec.distributions.base import Distribution
from bayesspec.distributions.compound_discrete import BetaBinomial, BetaNegativeBinomial, Hypergeometric
from bayesspec.distributions.degenerate import Flat, LogFlat, Point
from bayesspec.distributions.discrete import (
    Bernoulli,
    Binomial,
    DiscreteUniform,
    Geometric,
    NegativeBinomial,
    Poisson,
    ShiftedPoisson,
)
from bayesspec.distributions.elicitation import elicit_from_interval
from bayesspec.distributions.empirical import Finite, Sample
from bayesspec.distributions.gamma_beta import Beta, BetaPrime, Gamma, InverseGamma
from bayesspec.distributions.location_scale import (
    Cauchy,
    HalfCauchy,
    HalfNormal,
    Laplace,
    Normal,
    StudentT,
    TwoSidedLomax,
    Uniform,
)
from bayesspec.distributions.log_location_scale import LogNormal, LogStudentT
from bayesspec.distributions.mixture import BatchMixture, Mixture
from bayesspec.distributions.multivariate import (
    Categorical,
    Dirichlet,
    InverseWishart,
    Multinomial,
    MultivariateNormal,
    Wishart,
)
from bayesspec.distributions.parameters import (
    BINARY,
    COUNT,
    EXTENDED_REAL,
    INTEGER,
    NON_NEGATIVE,
    POSITIVE,
    POSITIVE_COUNT,
    POSITIVE_UNIT,
    REAL,
    UNIT,
    Domain,
    Parameter,
    Spelling,
)
from bayesspec.distributions.survival import Burr, Exponential, LogLomax, Lomax, Pareto, ParetoUniform, Weibull
from bayesspec.distributions.wrappers import Censored, Shifted, Truncated
from bayesspec.hooks import hookimpl

__all__ = [
    "BINARY",
    "COUNT",
    "EXTENDED_REAL",
    "INTEGER",
    "NON_NEGATIVE",
    "POSITIVE",
    "POSITIVE_COUNT",
    "POSITIVE_UNIT",
    "REAL",
    "UNIT",
    "BatchMixture",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "BetaNegativeBinomial",
    "BetaPrime",
    "Binomial",
    "Burr",
    "Categorical",
    "Cauchy",
    "Censored",
    "Dirichlet",
    "DiscreteUniform",
    "Distribution",
    "Domain",
    "Exponential",
    "Finite",
    "Flat",
    "Gamma",
    "Geometric",
    "HalfCauchy",
    "HalfNormal",
    "Hypergeometric",
    "InverseGamma",
    "InverseWishart",
    "Laplace",
    "LogFlat",
    "LogLomax",
    "LogNormal",
    "LogStudentT",
    "Lomax",
    "Mixture",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Parameter",
    "Pareto",
    "ParetoUniform",
    "Point",
    "Poisson",
    "Sample",
    "Shifted",
    "ShiftedPoisson",
    "Spelling",
    "StudentT",
    "Truncated",
    "TwoSidedLomax",
    "Uniform",
    "Weibull",
    "Wishart",
    "elicit_from_interval",
]


@hookimpl
def bayesspec_distributions() -> tuple[type[Distribution], ...]:
    """Return the built-in distribution classes that a spec may name."""
    return (
        *(Normal, StudentT, Cauchy, Laplace, Uniform),
        *(Gamma, Exponential, InverseGamma, LogNormal, Weibull, HalfNormal, HalfCauchy, Pareto, Lomax, Beta),
        *(Bernoulli, Binomial, Poisson, ShiftedPoisson, Geometric, NegativeBinomial),
        *(BetaBinomial, Hypergeometric, DiscreteUniform),
        *(Categorical, Multinomial, Dirichlet, MultivariateNormal, Wishart, InverseWishart),
        *(Flat, LogFlat, Point),
        *(BetaPrime, BetaNegativeBinomial, Burr, TwoSidedLomax, ParetoUniform, LogStudentT, LogLomax),
    )
