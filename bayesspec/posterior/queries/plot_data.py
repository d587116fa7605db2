"""Optional data that sinks may plot with a distribution. It is computed lazily, and omitted if that fails."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial, wraps

import numpy as np

from bayesspec import number_format
from bayesspec.distributions import Distribution
from bayesspec.errors import BayesspecError
from bayesspec.expressions import ONE, Term, find_leaves, get_constant_value
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.dataset.requests import AggregatesRequest, RowsRequest, build_count_aggregate
from bayesspec.model.graph import COLUMN_OPS, LikelihoodFactor, find_dimensions
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.analysis import Analysis
from bayesspec.posterior.estimation import estimate_with_error
from bayesspec.posterior.maximum_likelihood import build_flat_prior_model, compute_closed_form_mle
from bayesspec.posterior.queries.density_grid import build_density_curve, compute_plot_densities
from bayesspec.posterior.queries.estimands import build_estimands
from bayesspec.posterior.queries.predictives import PredictiveRequest
from bayesspec.posterior.queries.scope import QueryCompilationContext, QuerySubject
from bayesspec.posterior.query_nodes import replace_scalar_posterior_form
from bayesspec.results import DensityCurves, InferenceMethod, ResultExtras

# These affect only the appearance of plots, and are all empirical.
_SPARKLINE_POINT_COUNT = 49
_CURVE_POINT_COUNT = 161
_MAX_HISTOGRAM_ROWS = 2_000_000  # A histogram loads the rows into memory.
_MAX_UNIT_BIN_RANGE = 80  # Discrete data with a smaller range get one bin for each integer.
_BIN_COUNT_BOUNDS = (5, 60)
_DEFAULT_BIN_COUNT = 10  # For an interquartile range of zero.


def memoize_or_none[T](compute: Callable[..., T | None]) -> Callable[..., T | None]:
    """Return a cached version of `compute` that ignores floating-point errors, and gives None on `BayesspecError`."""

    @cache
    @wraps(compute)
    @ignore_float_errors
    def compute_or_none(*arguments: object) -> T | None:
        try:
            return compute(*arguments)
        except BayesspecError:
            return None

    return compute_or_none


def _evaluate_without_refinement[T](
    analysis: Analysis, expression: Term, row: KeyedTable, compute: Callable[[Distribution], T]
) -> tuple[T | None, InferenceMethod]:
    """Apply `compute` to the first approximation of the distribution of `expression` in one `row` of `analysis`.

    Return its result, or None if the distribution is improper, and the inference method.
    """
    output: T | None = None

    def capture_output(distribution: Distribution) -> dict[str, float]:
        nonlocal output
        output = compute(distribution) if np.all(distribution.proper) else None
        return {"value": 0.0}

    estimands = build_estimands(capture_output, use_absolute_error=True)
    estimates = estimate_with_error(analysis, expression, estimands, row, skip_refinement=True)
    return output, estimates.method


def _compute_scaled_likelihood(posterior: DensityCurves, prior: FloatArray) -> FloatArray | None:
    """Return the density of `posterior` divided by the `prior` density, scaled to the posterior's area.

    Return None if the ratio is 1, as it is without data, or has no finite area.
    """
    ratio = np.where((prior > 0) & np.isfinite(prior), posterior.density / prior, np.nan)
    if len(ratio) < 2 or np.allclose(ratio[~np.isnan(ratio)], 1.0):
        return None
    continuous_mass = 1 - sum(mass for _, mass in posterior.point_masses)
    area = np.nansum(ratio * np.gradient(posterior.x)) / continuous_mass
    return ratio / area if 0 < area < np.inf else None


def _build_observed_histogram(
    analysis: Analysis, factor: LikelihoodFactor, row: KeyedTable, is_discrete: bool
) -> tuple[FloatArray, FloatArray] | None:
    """Return the bin edges and densities of the observations of `factor` in `analysis` that match the keys of `row`.

    `is_discrete` selects integer bins. Return None unless the data are raw, uncensored scalars without covariates.
    """
    observed = factor.observed
    spec = factor.distribution_spec
    if not isinstance(observed, Term) or factor.summary_statistics or spec.strip_censoring() is not spec:
        return None
    if find_leaves(spec.get_expressions(), *COLUMN_OPS) or any(leaf.op not in COLUMN_OPS for leaf in observed.leaves):
        return None
    row_count = build_count_aggregate(factor.included_rows)
    counts = analysis.dataset.fetch(AggregatesRequest(factor.table, (), ONE, (row_count,)))
    if counts.values[row_count].sum() > _MAX_HISTOGRAM_ROWS:
        return None
    dimensions = tuple(find_dimensions(factor.get_expressions()))
    data = analysis.dataset.fetch(RowsRequest(factor.table, dimensions, factor.included_rows, (observed,)))
    key_pairs = zip(data.get_key_columns(row.label_codes), row.get_key_columns(row.label_codes), strict=True)
    matches_row = np.all([data_codes == row_code for data_codes, row_code in key_pairs], axis=0)
    values = data.values[observed][matches_row]
    if len(values) < 2:
        return None
    densities, edges = np.histogram(values, _choose_histogram_bins(values, is_discrete), density=True)
    return edges, densities


def _choose_histogram_bins(values: FloatArray, is_discrete: bool) -> FloatArray | int:
    """Return bin edges around each integer if `is_discrete` and `values` have a small range, and else a bin count.

    The count follows the Freedman-Diaconis rule, whose bin width is robust to outliers.
    """
    if is_discrete and np.ptp(values) < _MAX_UNIT_BIN_RANGE:
        return np.arange(values.min() - 0.5, values.max() + 1)
    interquartile_range = np.ptp(np.quantile(values, [0.25, 0.75]))
    bin_width = 2 * interquartile_range / len(values) ** (1 / 3)
    if not bin_width:
        return _DEFAULT_BIN_COUNT
    return int(np.clip(np.ceil(np.ptp(values) / bin_width), *_BIN_COUNT_BOUNDS))


def _format_closed_form(distribution: Distribution) -> str | None:
    """Return the first element of `distribution` in spec syntax, or None if it is unnamed or improper."""
    if not distribution.name or not np.all(distribution.proper):
        return None
    parameters = distribution.describe_element((0,) * len(distribution.shape))
    return number_format.format_distribution(distribution.name, parameters)


@dataclass(frozen=True, eq=False)
class _PlotDataSource:
    """Computes the fields of `ResultExtras` for `expression`, an element of `subject`, in the result `rows`."""

    analysis: Analysis
    expression: Term
    rows: KeyedTable
    subject: QuerySubject
    context: QueryCompilationContext

    @property
    def _is_posterior_variable(self) -> bool:
        """Whether the expression is the posterior of one latent variable."""
        return self.expression.op == "unknown" and self.expression.value.form == "posterior"

    def _compute_densities_in_form(self, form: str, row: KeyedTable, x: FloatArray) -> FloatArray | None:
        """Return the expression's density in `form` ("prior" or "plug_in") in `row` at `x`, or None if that fails."""
        expression = replace_scalar_posterior_form(self.expression, form)
        compute = partial(compute_plot_densities, x=x)
        return memoize_or_none(lambda: _evaluate_without_refinement(self.analysis, expression, row, compute)[0])()

    def compute_coarse_density(self, row_index: int) -> DensityCurves | None:
        """Return the density in the row at `row_index`, with enough points for a sparkline."""
        compute = partial(build_density_curve, point_count=_SPARKLINE_POINT_COUNT, extension=0.0)
        curves, _ = _evaluate_without_refinement(
            self.analysis, self.expression, self.rows.take_rows([row_index]), compute
        )
        return curves

    def compute_curves(self, row_index: int) -> DensityCurves | None:
        """Return the density at `row_index`, with a variable's prior and likelihood, or a predictive's data."""
        row = self.rows.take_rows([row_index])
        extension = 1.0 if self._is_posterior_variable else 0.0
        compute = partial(build_density_curve, point_count=_CURVE_POINT_COUNT, extension=extension)
        curves, method = _evaluate_without_refinement(self.analysis, self.expression, row, compute)
        if curves and self._is_posterior_variable:
            return self._add_prior_and_likelihood(curves, row, method)
        if curves and self.subject.predictive_request and self.expression.op == "fresh":
            return self._add_predictive_comparisons(curves, row, self.subject.predictive_request)
        return curves

    def _add_prior_and_likelihood(
        self, curves: DensityCurves, row: KeyedTable, method: InferenceMethod
    ) -> DensityCurves:
        """Return `curves` with the prior density in `row` if possible, and the likelihood if `method` is exact."""
        prior = self._compute_densities_in_form("prior", row, curves.x)
        is_histogram = curves.discrete and np.any(curves.x % 1)
        if prior is None or is_histogram:
            return curves
        # The tails of an approximate density are too inaccurate for the ratio.
        likelihood = _compute_scaled_likelihood(curves, prior) if method == "exact" else None
        return replace(curves, prior=prior, likelihood=likelihood)

    def _add_predictive_comparisons(
        self, curves: DensityCurves, row: KeyedTable, request: PredictiveRequest
    ) -> DensityCurves:
        """Return `curves` for `request` in `row` with the data's histogram, and the plug-in density if queried."""
        _, observation = request.branches[0]
        factor = observation.likelihood_factor
        histogram = plug_in = None
        if request.is_comparable_to_data:
            histogram = _build_observed_histogram(self.analysis, factor, row, curves.discrete)
        if factor.name in self.context.plug_in_names and self.subject.metadata["form"] == "predictive":
            plug_in = self._compute_densities_in_form("plug_in", row, curves.x)
        return replace(curves, observed_histogram=histogram, plug_in=plug_in)

    def format_prior(self, row_index: int) -> str | None:
        """Return the variable's prior at `row_index` as a closed form or else as source text. None if no variable."""
        if not self._is_posterior_variable:
            return None
        prior = self.analysis.get_variable(self.expression.value).prior
        source_text = prior.span.text if prior.span else None
        if find_leaves(prior.get_expressions(), "unknown"):
            return source_text
        if not prior.shape and not any(parameter.leaves for parameter in prior.get_expressions()):
            return _format_closed_form(prior.build_distribution(get_constant_value)) or source_text
        prior_expression = replace_scalar_posterior_form(self.expression, "prior")
        row = self.rows.take_rows([row_index])
        closed_form, _ = _evaluate_without_refinement(self.analysis, prior_expression, row, _format_closed_form)
        return closed_form or source_text

    def compute_unpooled_estimates(self) -> FloatArray | None:
        """Return the variable's closed-form maximum-likelihood estimate in each row, or None if it has none."""
        if not self._is_posterior_variable:
            return None
        ref = self.expression.value
        estimates = compute_closed_form_mle(build_flat_prior_model(self.analysis, ref.model_name)).get(ref.name)
        if estimates is None:
            return None
        level_indices = self.analysis.find_level_indices(ref, self.rows)
        return np.where(level_indices >= 0, estimates[(0, level_indices, *ref.element)], np.nan)


def build_plot_data(
    analysis: Analysis, expression: Term, rows: KeyedTable, subject: QuerySubject, context: QueryCompilationContext
) -> ResultExtras:
    """Return lazy, cached plot data for `expression`, an element of `subject`, in the result `rows` of `analysis`.

    `context` tells whether another query requests the plug-in predictive, which is then plotted too.
    """
    source = _PlotDataSource(analysis, expression, rows, subject, context)
    return ResultExtras(
        memoize_or_none(source.compute_curves),
        memoize_or_none(source.format_prior),
        memoize_or_none(source.compute_unpooled_estimates),
        memoize_or_none(source.compute_coarse_density),
    )
