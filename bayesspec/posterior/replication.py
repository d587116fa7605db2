"""Test statistics of datasets that are replicated from the posterior predictive distribution."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from bayesspec.distributions import Distribution, Normal
from bayesspec.errors import NoAnswer
from bayesspec.expressions import ONE, Term, evaluate_expression
from bayesspec.model.dataset.deduplication import ROW_COUNT
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.segments import AggregateFunction, SegmentReducer
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.preposterior import build_sum_spec
from bayesspec.posterior.variable_resolution import draw_joint_samples

MAX_REPLICATED_OBSERVATIONS = 10_000_000
"""Limit on the observations of one replicate, where each must be drawn individually."""
_QUANTILE_COST_IN_DRAWS = 20
"""Observations per aggregated row above which one quantile is cheaper than drawing them all (empirical)."""

type ConditionalSpec = tuple[Term, DistributionSpec]
"""A condition on a row, and the distribution of the observations for which it holds."""


@ignore_float_errors
def compute_group_statistic(
    statistic_name: str, groups: SegmentReducer, values: FloatArray, counts: FloatArray, scatter: FloatArray
) -> FloatArray:
    """Return the statistic `statistic_name` (mean, sd, min or max) of each of `groups`, shape ``(..., group_count)``.

    The last axis runs over rows. Each represents `counts` observations, with sum of squares `scatter` about `values`.
    """
    group_sizes = groups.reduce_groups(counts)
    if statistic_name == "sd":
        total_scatter = groups.aggregate("scatter", values, counts) + groups.reduce_groups(scatter)
        return np.sqrt(total_scatter / (group_sizes - 1))
    statistic = groups.aggregate(cast(AggregateFunction, statistic_name), values, counts, counts > 0)
    return np.where(group_sizes > 0, statistic, np.nan)


def _build_sum_specs(branches: Sequence[ConditionalSpec], statistic_name: str) -> list[ConditionalSpec] | None:
    """Return `branches` with the distribution of each row's sum, or None if sums cannot give `statistic_name`."""
    sum_branches = []
    for condition, spec in branches:
        sum_spec = build_sum_spec(spec, ROW_COUNT)
        is_sufficient = statistic_name == "mean" or (statistic_name == "sd" and spec.distribution_class is Normal)
        if not (sum_spec and is_sufficient):
            return None
        sum_branches.append((condition, sum_spec))
    return sum_branches


class StatisticReplicator:
    """Draws a test statistic of replicated data for each group.

    A row's mean is drawn directly if its sum has a named distribution, and so are its extremes and a normal's sd.
    Otherwise every observation is drawn.

    Parameters
    ----------
    analysis
        The fitted models.
    branches
        A row follows the first distribution whose condition holds, or else the last.
    aggregated_rows
        Rows that each represent several identically distributed observations.
    observation_counts
        The number of observations in each row, shape ``(row_count,)``.
    statistic_name
        One of "mean", "sd", "min" and "max".
    """

    def __init__(
        self,
        analysis: Analysis,
        branches: Sequence[ConditionalSpec],
        aggregated_rows: KeyedTable,
        observation_counts: FloatArray,
        statistic_name: str,
    ) -> None:
        """Prepare to simulate `statistic_name` from the likelihood `branches`, for `aggregated_rows`."""
        self._analysis = analysis
        self._aggregated_rows = aggregated_rows
        self._statistic_name = statistic_name
        branches = [*branches[:-1], (ONE, branches[-1][1])]
        expressions = [node for condition, spec in branches for node in (condition, *spec.get_expressions())]
        self._expressions = [expression for expression in dict.fromkeys(expressions) if expression.leaves]
        sum_branches = _build_sum_specs(branches, statistic_name)
        self._draws_totals = sum_branches is not None
        self._conditional_specs = sum_branches or branches
        row_count = len(observation_counts)
        total_count = observation_counts.sum()
        self._draws_extremes = statistic_name in ("min", "max") and total_count > _QUANTILE_COST_IN_DRAWS * row_count
        draws_row_summaries = self._draws_totals or self._draws_extremes
        if not draws_row_summaries and total_count > MAX_REPLICATED_OBSERVATIONS:
            raise NoAnswer(
                f"this `check` replicates every observation, and takes at most {MAX_REPLICATED_OBSERVATIONS:,}"
            )
        self._source_row_indices = (
            slice(None) if draws_row_summaries else np.repeat(np.arange(row_count), observation_counts.astype(np.int64))
        )
        self._observation_counts = observation_counts if draws_row_summaries else np.ones(int(total_count))
        group_indices = aggregated_rows.group_indices[self._source_row_indices]
        self._group_reducer = SegmentReducer(group_indices, len(analysis.dataset))
        self.values_per_replicate = len(self._observation_counts)
        """The number of values drawn for one replicate."""

    @ignore_float_errors
    def draw_statistics(self, replicate_count: int, rng: np.random.Generator) -> FloatArray:
        """Draw replicated datasets with `rng` and return their statistics, shape ``(replicate_count, group_count)``."""
        known_values = {ROW_COUNT: self._observation_counts}
        if self._expressions:
            samples = draw_joint_samples(self._analysis, self._expressions, self._aggregated_rows, replicate_count, rng)
            for expression, sample in zip(self._expressions, samples, strict=True):
                known_values[expression] = sample[:, self._source_row_indices]

        def draw_branch(spec: DistributionSpec) -> tuple[FloatArray, FloatArray]:
            distribution = spec.build_distribution(lambda expression: evaluate_expression(expression, known_values))
            return self._draw_row_summaries(distribution, (replicate_count, self.values_per_replicate), rng)

        *conditional_branches, (_, default_spec) = self._conditional_specs
        values, scatter = draw_branch(default_spec)
        for condition, spec in reversed(conditional_branches):
            branch_values, branch_scatter = draw_branch(spec)
            is_selected = evaluate_expression(condition, known_values)
            values = np.where(is_selected, branch_values, values)
            scatter = np.where(is_selected, branch_scatter, scatter)
        return compute_group_statistic(
            self._statistic_name, self._group_reducer, values, self._observation_counts, scatter
        )

    def _draw_row_summaries(
        self, distribution: Distribution, shape: tuple[int, int], rng: np.random.Generator
    ) -> tuple[FloatArray, FloatArray]:
        """Draw each row's mean or extreme from `distribution` with `rng`, and the sum of squares about it.

        Both broadcast to `shape`, which is ``(replicate_count, values_per_replicate)``.
        """
        n = self._observation_counts
        if self._draws_extremes:
            # The minimum of n standard uniforms is 1 - exp(-E / n), where E is standard exponential.
            tail_probability = -np.expm1(-rng.standard_exponential(shape) / n)
            quantile = distribution.quantile if self._statistic_name == "min" else distribution.upper_quantile
            return quantile(tail_probability), 0 * n
        means = distribution.draw(rng, shape) / n
        if self._draws_totals and self._statistic_name == "sd":
            # A normal sample's sum of squares is its variance times a chi-square with n - 1 degrees of freedom.
            return means, distribution.variance() / n * rng.gamma((n - 1) / 2, 2.0, shape)
        return means, np.zeros(1)
