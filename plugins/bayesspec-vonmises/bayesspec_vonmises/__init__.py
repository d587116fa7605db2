"""Directions for bayesspec: the von Mises distribution, and a conjugate prior on its mean direction."""

from bayesspec.plugin import Distribution, Family, hookimpl
from bayesspec_vonmises.distributions import CompoundVonMises, VonMises
from bayesspec_vonmises.family import MeanDirection

__all__ = ["CompoundVonMises", "MeanDirection", "VonMises"]


@hookimpl
def bayesspec_distributions() -> list[type[Distribution]]:
    """Return the distribution classes that this plugin registers."""
    return [VonMises, CompoundVonMises]


@hookimpl
def bayesspec_families() -> list[Family]:
    """Return the conjugate family that this plugin registers."""
    return [MeanDirection()]
