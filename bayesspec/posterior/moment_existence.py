"""Decide whether an expression's moments exist, by evaluating it far beyond the draws of its fits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayesspec.expressions import Term
from bayesspec.inference.engine import Fit, WeightedPoints
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.numerics.array_types import FloatArray, IndexArray
from bayesspec.numerics.monte_carlo import DrawWeights, RandomStream
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.pushforward import tail_index
from bayesspec.posterior.pushforward.monte_carlo import simulate_expression
from bayesspec.posterior.pushforward.variable_order import IntegrationContext, OrderedVariables
from bayesspec.posterior.substitution import PosteriorSubstitution


def classify_moments_from_tail_probes(
    analysis: Analysis,
    expression: Term,
    rows: KeyedTable,
    fits: Sequence[Fit],
    values: FloatArray,
    context: IntegrationContext,
) -> tail_index.MomentExistence:
    """Classify whether the mean and variance of `expression` in `analysis` exist, for each of `rows`.

    This uses its growth along the tail probes of `fits`, and the tails of its conditional distributions there.
    `values` are its draws, shape ``(draw_count, row_count)``. An undefined variance is flagged in `context`.
    """
    from bayesspec.inference.tail_probes import PROBE_REPLICATE_COUNT

    rng = RandomStream.TAIL_PROBE_VALUES.create_generator(analysis.context.settings.seed)

    def simulate_at_probes(probed_fit: Fit, points: WeightedPoints, count: int) -> tuple[FloatArray, OrderedVariables]:
        """Simulate `expression` at the first `count` `points` of `probed_fit`, with ordinary draws of other fits."""
        point_indices = np.arange(count)

        def get_fit_nodes(fit: Fit) -> tuple[WeightedPoints, IndexArray | None]:
            if fit is probed_fit:
                return points, point_indices
            nodes, fit_draws = fit.get_draws()
            return nodes, fit_draws.resample_indices(count, rng) if fit_draws else None

        # With zero weights, a draw at which `expression` is undefined raises no error.
        draws = replace(DrawWeights.build_uniform(count), weights=np.zeros(count), is_quasi_monte_carlo=False)
        substitution = PosteriorSubstitution(analysis, IntegrationContext(), get_fit_nodes, is_monte_carlo=True)
        return simulate_expression(substitution.substitute_posterior(expression, rows), draws, rng)

    existence: tail_index.MomentExistence = tail_index.BOTH_MOMENTS_FINITE
    for fit in fits:
        probes = fit.get_tail_probes()
        if not probes:
            continue
        point_values, ordered_variables = simulate_at_probes(fit, probes.points, len(probes.points.log_weights))
        # The unreplicated points come first: a typical point and the extremes.
        probe_count = len(probes.path_indices)
        unreplicated_count = len(point_values) - probe_count * PROBE_REPLICATE_COUNT
        point_values = np.broadcast_to(point_values, (len(point_values), len(rows)))
        probe_values = point_values[unreplicated_count:].reshape(probe_count, PROBE_REPLICATE_COUNT, len(rows))
        path_existence = tail_index.classify_moments_along_paths(
            values, probe_values, probes.path_indices, probes.log_tail_probabilities
        )
        existence = tail_index.combine_moment_existence(existence, path_existence)
        if ordered_variables.variables:
            _, variables_at_extremes = simulate_at_probes(fit, probes.points, unreplicated_count)
            conditional_existence = tail_index.classify_conditional_moments(variables_at_extremes)
            existence = tail_index.combine_moment_existence(existence, conditional_existence)
    context.has_heavy_tail |= bool(np.isnan(existence[1]).any())
    return existence
