"""Solve an expression for the one latent variable in it, which may appear through a link such as `sqrt` or `log`."""

from dataclasses import dataclass

import numpy as np

from bayesspec.expressions import (
    ONE,
    Term,
    evaluate_expression,
    get_constant_value,
    iterate_subexpressions,
    substitute_subexpressions,
)
from bayesspec.expressions.calculus import (
    ValueRange,
    build_derivative,
    compute_value_range,
    find_denominators,
    find_preimages,
)
from bayesspec.expressions.pattern_matching import match_affine
from bayesspec.model.dataset.validation import depends_only_on_columns
from bayesspec.model.graph import find_variable_refs
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import ignore_float_errors

_LINK_PLACEHOLDER = Term("link")


@dataclass(frozen=True)
class AffineLink:
    """An expression written as ``offset + slope * link``.

    `link` depends only on the variable's `leaf`, and `offset` and `slope` only on data columns.
    """

    leaf: Term
    link: Term
    offset: Term
    slope: Term

    @classmethod
    def from_expression(cls, expression: Term, name: str) -> AffineLink | None:
        """Decompose `expression`, whose only latent variable must be `name`. Return None if it has no such form."""
        refs = find_variable_refs([expression])
        if [ref.name for ref in refs] != [name]:
            return None
        leaf = refs[0].to_expression()
        links = [candidate for candidate in iterate_subexpressions([expression]) if candidate.leaves == {leaf}]
        for link in (leaf, *reversed(links)):
            outer_expression = substitute_subexpressions(expression, {link: _LINK_PLACEHOLDER})
            if leaf in outer_expression.leaves:
                continue
            coefficients = match_affine(outer_expression, [_LINK_PLACEHOLDER])
            if not coefficients or _LINK_PLACEHOLDER not in coefficients:
                continue
            offset = coefficients[ONE]
            slope = coefficients[_LINK_PLACEHOLDER]
            if depends_only_on_columns(offset) and depends_only_on_columns(slope):
                return cls(leaf, link, offset, slope)
        return None

    @ignore_float_errors
    def find_preimages(self, values: FloatArray) -> list[FloatArray]:
        """Return, for each branch of the link, the variable's values at which it equals `values`; NaN where none."""
        return find_preimages(self.link, self.leaf, values, get_constant_value) or []

    @ignore_float_errors
    def find_unique_crossing(self, values: FloatArray, variable_range: ValueRange) -> tuple[FloatArray, bool] | None:
        """Return the point in `variable_range` where the link crosses each of `values`, and whether it is increasing.

        Returns None if the link may have a pole there, or the crossings are not unique or differ in direction.
        """
        if self.link is self.leaf:
            return values, True
        for denominator, _ in find_denominators(self.link):
            min_denominator, max_denominator = compute_value_range(denominator, {self.leaf: variable_range})
            if np.any((min_denominator < 0) & (max_denominator > 0)):
                return None
        lower, upper = variable_range
        roots = [root for root in self.find_preimages(values) if np.any((root > lower) & (root < upper))]
        if len(roots) != 1 or not np.isfinite(roots[0]).all():
            return None
        slopes = evaluate_expression(build_derivative(self.link, self.leaf), {self.leaf: roots[0]})
        is_increasing = bool(np.all(slopes > 0))
        return (roots[0], is_increasing) if is_increasing or np.all(slopes < 0) else None
