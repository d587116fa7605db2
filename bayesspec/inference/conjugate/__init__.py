"""Conjugate families: their declarations, matching against likelihood factors, and the generic posterior update."""

from bayesspec.hooks import hookimpl
from bayesspec.inference.conjugate import beta_dirichlet, gamma, normal, support_bounds
from bayesspec.inference.conjugate.base import Family, Row, Statistics

__all__ = ["Family", "Row", "Statistics"]


@hookimpl
def bayesspec_families() -> list[Family]:
    """Return one instance of each built-in conjugate family."""
    return [family() for module in (beta_dirichlet, gamma, normal, support_bounds) for family in module.FAMILIES]
