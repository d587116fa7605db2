"""A small dataset on which both a family's statistics and its likelihood's own density can be evaluated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from bayesspec.distributions import Distribution, Parameter
from bayesspec.expressions import ONE, ZERO, Aggregate, Term, evaluate_expression
from bayesspec.expressions.aggregates import total
from bayesspec.inference.conjugate import Family, Row, Statistics
from bayesspec.inference.conjugate.matching import FamilyMatch
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.tensors import (
    ExpressionTensor,
    build_tensor,
    convert_array_to_tensor,
    evaluate_tensor,
    flatten_elements,
)
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.segments import SegmentReducer

# These values are arbitrary. They avoid 0, 1 and each other, so that errors in a family's formulas do not cancel.
_FIRST_PARAMETER_MAGNITUDE = 2.3
_VECTOR_ELEMENT_OFFSETS = np.arange(3) * 0.6
_INTEGER_PARAMETER_MULTIPLIER = 3
_BOUNDED_MIDPOINT_MAGNITUDE = 4  # The magnitude that maps to the midpoint of a bounded domain.
_UNBOUNDED_PARAMETER_ORIGIN = -1.9
_FACTOR_RANGE = (0.5, 0.9)
_OFFSET_RANGE = (0.02, 0.1)
_TRUE_VALUE_PROBABILITY = 0.7  # Observations are generated at this quantile of the prior.
_CENSORING_PERIOD = 3  # One row in this many is censored.
# Both tails and the center: counts that were all 0 or 1 would hide a missing factorial.
_OBSERVATION_PROBABILITIES = (0.6, 0.97, 0.05, 0.8, 0.3, 0.995)
_PROBABILITY_JITTER_RANGE = (0.995, 1.0)
_DEFAULT_ROW_COUNT = len(_OBSERVATION_PROBABILITIES)

_FACTOR_LEAF = Term("number", value=("fixture", "factor"))
_OFFSET_LEAF = Term("number", value=("fixture", "offset"))
_OBSERVED_LEAF = Term("number", value=("fixture", "observed"))


def _build_leaves(name: str, shape: tuple[int, ...]) -> ExpressionTensor:
    """Build a tensor of `shape` whose elements are distinct placeholder leaves labeled with `name`."""
    return build_tensor(shape, lambda *element: Term("number", value=(name, element)))


def _map_leaves_to_columns(leaves: ExpressionTensor, array: FloatArray) -> dict[Term, FloatArray]:
    """Map each element of `leaves` to its 1-D column of `array`, which has shape ``(row_count, *leaves_shape)``."""
    columns = array.reshape(len(array), -1).T
    return dict(zip(flatten_elements(leaves), columns, strict=True))


def _choose_parameter_value(parameter: Parameter, parameter_index: int) -> FloatArray | float:
    """Return an arbitrary value in the domain of the scalar or vector `parameter`, varying with `parameter_index`."""
    if parameter.rank > 1:
        raise ValueError(f"check_family has no default for the matrix parameter `{parameter.name}`: give its value")
    domain = parameter.domain
    magnitude = _FIRST_PARAMETER_MAGNITUDE + parameter_index + (_VECTOR_ELEMENT_OFFSETS if parameter.rank else 0.0)
    if domain.is_integer:
        return np.clip(np.round(_INTEGER_PARAMETER_MULTIPLIER * magnitude), domain.lower, domain.upper)
    width = domain.upper - domain.lower
    if np.isfinite(width):
        return domain.lower + width * magnitude / (magnitude + _BOUNDED_MIDPOINT_MAGNITUDE)
    if np.isfinite(domain.upper):
        return domain.upper - magnitude
    return max(domain.lower, _UNBOUNDED_PARAMETER_ORIGIN) + magnitude


def _build_known_parameters(family: Family, known: Mapping[str, ArrayLike]) -> dict[str, ExpressionTensor]:
    """Return constants for the likelihood parameters of `family` other than its slot: from `known`, or defaults.

    Keys keep the parameterization that `known` uses. Raise `ValueError` if `known` has any other key.
    """
    values = {}
    for parameter_index, parameter in enumerate(family.likelihood.parameters):
        if parameter is family.parameter:
            continue
        names = [parameter.name, *(spelling.name for spelling in parameter.spellings)]
        name = next((name for name in names if name in known), parameter.name)
        value = known[name] if name in known else _choose_parameter_value(parameter, parameter_index)
        values[name] = convert_array_to_tensor(value)
    unexpected_names = known.keys() - values.keys()
    if unexpected_names:
        raise ValueError(f"`known` takes {sorted(values)} here, and not {sorted(unexpected_names)}")
    return values


@dataclass(frozen=True)
class FamilyFixture:
    """A family with a prior and test rows, which vary in factor, offset and censoring if the family allows that."""

    match: FamilyMatch
    prior: Distribution
    variable: ExpressionTensor
    """Placeholder leaves for the latent variable."""
    y: ExpressionTensor
    """Placeholder leaves for the observation."""
    columns: Mapping[Term, FloatArray]
    """Values of every leaf but those of `variable`, each of shape ``(row_count,)``."""

    @property
    def family(self) -> Family:
        """The family under test."""
        return self.match.family

    def __len__(self) -> int:
        return len(self.columns[_FACTOR_LEAF])

    def select_rows(self, rows: slice | list[int]) -> FamilyFixture:
        """Return a copy that has only `rows`."""
        return replace(self, columns={leaf: column[rows] for leaf, column in self.columns.items()})

    def remove_censoring(self) -> FamilyFixture:
        """Return a copy in which every row is uncensored."""
        return replace(self, columns={**self.columns, _OBSERVED_LEAF: np.ones(len(self))})

    def get_observations(self) -> FloatArray:
        """Return the observed values, shape ``(row_count, *event_shape)``."""
        return evaluate_tensor(self.y, self.columns.__getitem__)

    def compute_statistics(self, level_count: int = 1) -> Statistics:
        """Compute the family's statistics, shape ``(1, level_count)``, with row i in level i % `level_count`."""
        statistics = self.match.declare_statistics(self.y)
        values = {name: self._evaluate_aggregate(statistic, level_count) for name, statistic in statistics.items()}
        return Statistics(**values)

    def compute_log_constant(self) -> float:
        """Sum `Family.constant` over all rows."""
        row_constant = self.family.constant(self.match.build_row(self.y))
        return self._evaluate_aggregate(total(row_constant), 1).item()

    def _evaluate_aggregate(self, statistic: Aggregate | Sequence[Aggregate], level_count: int) -> FloatArray:
        """Evaluate `statistic` with row i in level i % `level_count`.

        The result has shape ``(1, level_count)``, and a sequence of aggregates adds a last axis.
        """
        if not isinstance(statistic, Aggregate):
            return np.stack([self._evaluate_aggregate(element, level_count) for element in statistic], axis=-1)
        expressions = (statistic.term, statistic.weight, statistic.where)
        arrays = (np.broadcast_to(self._evaluate_on_rows(expression), len(self)) for expression in expressions)
        level_reducer = SegmentReducer(np.arange(len(self)) % level_count, level_count)
        return level_reducer.aggregate(statistic.kind, *arrays)[None]

    def _evaluate_on_rows(self, expression: Term) -> FloatArray:
        """Evaluate `expression` on the columns. The result is broadcastable to ``(row_count,)``."""
        return evaluate_expression(expression, self.columns)

    def build_row(self) -> Row:
        """Build a `Row` whose attributes are arrays over the rows, as `Family.predictive` expects."""
        return self.match.build_row(convert_value=lambda tensor: evaluate_tensor(tensor, self._evaluate_on_rows))

    def build_likelihood(self, theta: FloatArray) -> Distribution:
        """Build the distribution of each row at each value in `theta`, with batch shape ``(node_count, row_count)``."""
        theta_columns = _map_leaves_to_columns(self.variable, theta)
        leaf_values = {**self.columns, **{leaf: column[:, None] for leaf, column in theta_columns.items()}}
        spec = self.match.distribution_spec
        return spec.build_distribution(lambda expression: evaluate_expression(expression, leaf_values))

    def compute_log_likelihood(self, theta: FloatArray) -> FloatArray:
        """Sum the rows' log densities at each value in `theta`, without the family's formulas: ``(node_count,)``."""
        likelihood = self.build_likelihood(theta)
        y = self.get_observations()
        log_densities = likelihood.log_density(y)
        if self.family.censoring:
            log_densities = np.where(self.columns[_OBSERVED_LEAF] > 0, log_densities, likelihood.log_sf(y))
        return np.where(likelihood.valid, log_densities, -np.inf).sum(axis=1)


def _build_family_match(family: Family, variable: ExpressionTensor, known: Mapping[str, ArrayLike]) -> FamilyMatch:
    """Build the most general likelihood in `variable` that `family` declares, with the parameters in `known`."""
    factor = ONE if family.link == "identity" else _FACTOR_LEAF
    offset = _OFFSET_LEAF if family.link == "affine" else ZERO
    observed = _OBSERVED_LEAF if family.censoring else ONE
    slot = offset + factor * variable**family.power if isinstance(variable, Term) else variable
    spec = DistributionSpec(family.likelihood, {**_build_known_parameters(family, known), family.slot: slot})
    return FamilyMatch(family, spec, factor=factor, offset=offset, observed=observed)


def _draw_observations(fixture: FamilyFixture, true_value: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Generate one observation per row of `fixture` from the likelihood at `true_value`, using `rng`.

    Scalar observations are jittered quantiles that cover both tails; vector observations are random draws.
    """
    likelihood = fixture.build_likelihood(true_value[None])
    event_shape = fixture.match.distribution_spec.shape
    row_count = len(fixture)
    if event_shape:
        return likelihood.draw(rng, (1, row_count, *event_shape))[0]
    probabilities = np.resize(_OBSERVATION_PROBABILITIES, row_count)
    return likelihood.quantile(probabilities * rng.uniform(*_PROBABILITY_JITTER_RANGE, row_count))[0]


def _build_default_prior(family: Family) -> Distribution:
    """Build a member of the prior class of `family` with arbitrary parameters."""
    parameters = family.prior.parameters
    return family.prior(*(_choose_parameter_value(parameter, index) for index, parameter in enumerate(parameters)))


def _choose_row_count(family: Family, observations: FloatArray | None) -> int:
    """Return the length of `observations`, or a default. Raise `ValueError` if `family` cannot use that length."""
    if observations is None:
        return _DEFAULT_ROW_COUNT if family.closed else 1
    row_count = len(observations)
    if not row_count or (row_count > 1 and not family.closed):
        raise ValueError(
            f"`data` needs at least one row, and exactly one for a family that is not closed, but it has {row_count}"
        )
    return row_count


def build_family_fixture(
    family: Family, prior: Distribution | None, known: Mapping[str, ArrayLike], data: ArrayLike | None, seed: int
) -> FamilyFixture:
    """Build a fixture for `family` from `prior`, the likelihood parameters `known` and the observations `data`.

    Missing values get defaults, with random ones drawn from `seed`. Raise `ValueError` for unsuitable arguments.
    """
    if prior is None:
        prior = _build_default_prior(family)
    if type(prior) is not family.prior or prior.shape or not prior.proper:
        raise ValueError(f"`prior` must be one proper {family.prior.__name__}")
    true_value = np.asarray(prior.mean() if prior.rank else prior.quantile(_TRUE_VALUE_PROBABILITY))
    variable = _build_leaves("unknown", true_value.shape)
    match = _build_family_match(family, variable, known)
    prior_parameters = {name: convert_array_to_tensor(value) for name, value in prior.values.items()}
    if reason := family.objection(match.build_row(), prior_parameters):
        raise ValueError(f"the {family.name} family rejects these values ({reason}): give `prior` or `known`")

    rng = np.random.default_rng(seed)
    observations = None if data is None else np.asarray(data, float)
    row_count = _choose_row_count(family, observations)
    columns: dict[Term, FloatArray] = {
        _FACTOR_LEAF: rng.uniform(*_FACTOR_RANGE, row_count),
        _OFFSET_LEAF: rng.uniform(*_OFFSET_RANGE, row_count),
        _OBSERVED_LEAF: (np.arange(row_count) % _CENSORING_PERIOD != 1).astype(float),
    }
    fixture = FamilyFixture(match, prior, variable, ZERO, columns)
    if observations is None:
        observations = _draw_observations(fixture, true_value, rng)
    y = _build_leaves("y", observations.shape[1:])
    return replace(fixture, y=y, columns=columns | _map_leaves_to_columns(y, observations))
