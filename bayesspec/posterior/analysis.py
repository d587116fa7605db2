"""The models of a spec bound to one dataset. Each model is planned and fitted on first use."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from bayesspec.errors import BayesspecError, NoAnswer, SpecError
from bayesspec.expressions import Term
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.conjugate import Family
from bayesspec.inference.engine import IMPOSSIBLE_DATA_ERROR, Engine, Fit, Settings
from bayesspec.inference.marginalization.base import MarginalizationNotApplicable
from bayesspec.inference.planner.selection import InferencePlan, build_inference_plan
from bayesspec.model.dataset.dataset import Dataset
from bayesspec.model.dataset.keyed_table import KeyedTable
from bayesspec.model.dataset.requests import AggregatesRequest
from bayesspec.model.dataset.row_evaluator import VariableValues
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.graph import LatentVariable, ModelGraph, VariableRef
from bayesspec.numerics.array_types import BoolArray, FloatArray, IndexArray
from bayesspec.posterior.query_nodes import PreposteriorQuery, ScalarSubquery
from bayesspec.posterior.result_table import ResultTable, concatenate_results
from bayesspec.results import InferenceMethod

ModelName = str | None
"""The name of a candidate model, or None in a spec that has only one model."""
_FORCED_ENGINE_REASON = "an engine was forced"


def has_non_enumerable_point_mass(prior: DistributionSpec) -> bool:
    """Return whether `prior` has a `Point` that an engine cannot enumerate.

    An engine enumerates only constant integer locations in a discrete prior.
    """
    return any(
        not (prior.is_discrete and location.op == "const" and location.value % 1 == 0)
        for location in prior.get_point_mass_locations()
    )


def _check_no_point_masses(remaining_variables: Sequence[LatentVariable]) -> None:
    """Raise `NoAnswer` if the prior of any of `remaining_variables` has a point mass that cannot be enumerated."""
    for variable in remaining_variables:
        if has_non_enumerable_point_mass(variable.prior):
            fix = "Put the `Point` directly in a `Mixture` that is the whole prior."
            raise NoAnswer(f"no engine can take a spike so deep in the prior of `{variable.name}`", variable.span, fix)


def _build_no_engine_error(model_name: ModelName, forced_engine: str | None, reason: str | None) -> NoAnswer:
    """Build the error that `forced_engine`, or every engine if that is None, rejects `model_name` for `reason`."""
    description = f"the model `{model_name}`" if model_name else "this model"
    if forced_engine:
        fix = "Leave the engine unset, and the first that applies is used."
        return NoAnswer(f"the {forced_engine} engine cannot take {description}: {reason}", fix=fix)
    fix = "Use fewer groups or predictors, or conjugate priors."
    return NoAnswer(f"no engine can take {description}: {reason}", fix=fix)


class MissingLevelError(SpecError):
    """A query names a level that is absent from one `by` group. Other groups may have it."""


@dataclass
class WarningCollector:
    """The warnings of a run, without duplicates. Dictionaries with None values serve as ordered sets."""

    warnings: dict[tuple[str, str], None] = field(default_factory=dict)
    """The ``(code, message)`` pairs."""
    failed_groups_by_cause: dict[str, dict[str, None]] = field(default_factory=dict)
    """For each error cause, descriptions of the `by` groups that have no result because of it."""
    has_heavy_tail: bool = False
    """Whether the current query needed a moment that may not exist."""

    def add_warning(self, code: str, message: str) -> None:
        """Record the warning `message` under `code`, unless it is already recorded."""
        self.warnings[code, message] = None


@dataclass(frozen=True, eq=False)
class AnalysisContext:
    """The configuration that all analyses of one run share."""

    families: Sequence[Family]
    engines: Sequence[Engine]
    settings: Settings
    impossible_row_requests: Mapping[ModelName, Sequence[AggregatesRequest]] = field(default_factory=dict)
    """For each model, requests that count the rows outside the support of its likelihood."""

    @cached_property
    def get_plan(self) -> Callable[[ModelGraph, tuple[tuple[str, str], ...]], InferencePlan]:
        """The memoized planner. It takes a graph, and the ``(name, reason)`` of each variable not to marginalize."""
        return cache(lambda graph, exclusions: build_inference_plan(graph, self.families, dict(exclusions)))

    @cached_property
    def without_forced_engine(self) -> AnalysisContext:
        """This context with automatic engine selection."""
        return replace(self, settings=replace(self.settings, engine=None)) if self.settings.engine else self


@dataclass(frozen=True)
class RefitInterpolant:
    """The result of a preposterior query as a function of one future observation, with its method and error."""

    function: Callable[[FloatArray], FloatArray]
    method: InferenceMethod
    error: FloatArray | float


class Analysis:
    """All models of a spec with one dataset, and the cached fits and results that queries share.

    Parameters
    ----------
    graphs
        The models, by name.
    dataset
        The data, with one or more `by` groups.
    context
        The conjugate families, engines and settings.
    warning_collector
        Receives the warnings and the failed groups.
    """

    def __init__(
        self,
        graphs: Mapping[ModelName, ModelGraph],
        dataset: Dataset,
        context: AnalysisContext,
        warning_collector: WarningCollector,
    ) -> None:
        """Bind the model `graphs` to `dataset`, with empty caches. Warnings go to `warning_collector`."""
        self.graphs = graphs
        self.dataset = dataset
        self.context = context
        self.warning_collector = warning_collector
        self.refit_perturbation = 0.0
        self._fixed_values: Mapping[Term, float] = {}

        # The copies made by `with_refit_perturbation` and `with_fixed_values` share these caches.
        self.get_model_and_engine = cache(self._select_model_and_engine)
        self.get_subquery_result = cache(self._evaluate_subquery)
        self.fits: dict[ModelName, Fit | NoAnswer] = {}
        self.group_analyses: dict[int, Analysis] = {}
        self.flat_prior_models: dict[ModelName, ConditionedModel] = {}
        self.maximum_likelihood_estimates: dict[ModelName, tuple[VariableValues, InferenceMethod]] = {}
        self.joint_grid_fits: dict[tuple[ModelName, str], Fit | None] = {}
        """By model, and by the variable that is on the grid instead of marginalized. None if quadrature failed."""
        self.sampled_refits: dict[tuple[PreposteriorQuery, bytes, bytes], ResultTable] = {}
        """By query, source group indices and future observations."""
        self.refit_interpolants: dict[tuple[PreposteriorQuery, float, bytes], RefitInterpolant] = {}
        """By query, refit perturbation and row keys."""

    def with_refit_perturbation(self, error_multiple: float) -> Analysis:
        """Return a copy in which each refit result of `after` is shifted by `error_multiple` times its error."""
        analysis = copy.copy(self)
        analysis.refit_perturbation = error_multiple
        return analysis

    def with_fixed_values(self, values: Mapping[Term, float]) -> Analysis:
        """Return a copy in which the variable leaves in `values` are fixed. The refits of `after` ignore them."""
        analysis = copy.copy(self)
        analysis._fixed_values = values
        return analysis

    def get_fixed_values(self, ref: VariableRef, rows: KeyedTable) -> FloatArray:
        """Return the fixed value of `ref` in each of `rows`, shape ``(row_count,)``, with NaN where it is not fixed."""
        get_codes = self.dataset.get_label_codes
        values = np.full(len(rows), np.nan)
        for leaf, value in self._fixed_values.items():
            if replace(leaf.value, keys=ref.keys) == ref:
                key_matches = [
                    get_codes(key, rows) == get_codes(fixed_key, rows)
                    for key, fixed_key in zip(ref.keys, leaf.value.keys, strict=True)
                ]
                values = np.where(np.all(key_matches, axis=0), value, values)
        return values

    def get_variable(self, ref: VariableRef) -> LatentVariable:
        """Return the latent variable that `ref` refers to."""
        return self.graphs[ref.model_name].variables[ref.name]

    def find_level_indices(self, ref: VariableRef, rows: KeyedTable) -> IndexArray:
        """Return the index of the level that `ref` selects in each of `rows`, or -1 if the data have no such level."""
        return self.dataset.find_level_indices(self.get_variable(ref).index, ref.keys, rows)

    def _evaluate_subquery(self, subquery: ScalarSubquery) -> ResultTable:
        """Evaluate `subquery` on this analysis, without caching."""
        return subquery.compute_result(self)

    def build_conditioned_model(
        self, graph: ModelGraph, exclusions: Mapping[str, str] | None = None
    ) -> ConditionedModel:
        """Plan `graph` and bind it to the data, planning again whenever the data rule out a marginalization.

        `exclusions` maps the names of variables that must not be marginalized to the reason.
        """
        exclusions = dict(exclusions or {})
        while True:
            try:
                return ConditionedModel(self.context.get_plan(graph, tuple(exclusions.items())), self.dataset)
            except MarginalizationNotApplicable as error:
                exclusions[error.variable_name] = error.reason

    def _build_cross_check_models(self, default_model: ConditionedModel) -> list[ConditionedModel]:
        """Return variants of `default_model` that marginalize less, in order of preference, for a forced engine.

        A forced engine is a cross-check, so it should share little computation with the default. The first variant
        marginalizes no observed ancestor. For an exact model, a second excludes only the smallest variable.
        """
        graph = default_model.graph
        names_by_size = sorted(
            graph.observed_ancestors, key=lambda name: (default_model.count_coordinates(graph.variables[name]), name)
        )
        excluded_name_lists = [names_by_size]
        if not default_model.plan.remaining_variables:
            excluded_name_lists.append(names_by_size[:1])
        return [
            self.build_conditioned_model(graph, dict.fromkeys(names, _FORCED_ENGINE_REASON))
            for names in excluded_name_lists
        ]

    def _select_model_and_engine(self, model_name: ModelName) -> tuple[ConditionedModel, Engine]:
        """Return `model_name` bound to the data, and the first engine that supports it. Raise `NoAnswer` if none."""
        graph = self.graphs[model_name]
        forced_engine = self.context.settings.engine
        default_model = self.build_conditioned_model(graph)
        models = [default_model]
        engines = list(self.context.engines)
        if forced_engine and graph.observed_ancestors:
            engines = [engine for engine in engines if engine.name == forced_engine]
            if forced_engine != "exact":
                models = [*self._build_cross_check_models(default_model), default_model]
        _check_no_point_masses(default_model.plan.remaining_variables)
        for model in models:
            for engine in engines:
                if not engine.objection(model):
                    return model, engine
        raise _build_no_engine_error(model_name, forced_engine, engines[-1].objection(default_model))

    def get_selected_plan(self, model_name: ModelName) -> InferencePlan:
        """Return the inference plan with which `model_name` is fitted, without fitting it."""
        model, _ = self.get_model_and_engine(model_name)
        return model.plan

    def get_fit(self, model_name: ModelName) -> Fit:
        """Return the cached fit of `model_name`, or raise the `NoAnswer` with which fitting failed.

        The fit's `errors_by_group` lists the groups that have no posterior.
        """
        if model_name not in self.fits:
            self.fits[model_name] = self._fit_model(model_name)
        fit = self.fits[model_name]
        if isinstance(fit, NoAnswer):
            raise fit
        return fit

    def _fit_model(self, model_name: ModelName) -> Fit | NoAnswer:
        """Fit `model_name`. If the data are impossible or the engine fails, return the error so that it is cached."""
        model, engine = self.get_model_and_engine(model_name)
        is_impossible = self.find_impossible_groups(model_name)
        if is_impossible.all() and len(is_impossible):
            return IMPOSSIBLE_DATA_ERROR
        try:
            fit = engine.fit(model, self.context.settings)
        except NoAnswer as error:
            return error
        impossible_group_errors = dict.fromkeys(np.flatnonzero(is_impossible).tolist(), IMPOSSIBLE_DATA_ERROR)
        fit.errors_by_group = {**fit.errors_by_group, **impossible_group_errors}
        return fit

    def find_impossible_groups(self, model_name: ModelName) -> BoolArray:
        """Return a mask, shape ``(group_count,)``, of the groups with a row outside the support of `model_name`."""
        is_impossible = np.zeros(len(self.dataset), dtype=bool)
        for request in self.context.impossible_row_requests.get(model_name, ()):
            counts = self.dataset.fetch(request)
            has_impossible_rows = counts.values[request.aggregates[0]] > 0
            is_impossible[counts.group_indices[has_impossible_rows]] = True
        return is_impossible

    def record_group_failures(self, errors_by_group: Mapping[int, BayesspecError]) -> BoolArray:
        """Record the groups in `errors_by_group` for a warning, and return their mask, shape ``(group_count,)``.

        If every group failed, raise the first error instead.
        """
        has_failed = np.zeros(len(self.dataset), dtype=bool)
        has_failed[list(errors_by_group)] = True
        if errors_by_group and has_failed.all():
            raise next(iter(errors_by_group.values()))
        key_columns = [
            [f"{name} = {label}" for label in self.dataset.label_encoder.decode(codes[has_failed])]
            for name, codes in self.dataset.groups.label_codes.items()
        ]
        failed_groups = np.flatnonzero(has_failed).tolist()
        for group_index, keys in zip(failed_groups, zip(*key_columns, strict=True), strict=False):
            cause = errors_by_group[group_index].cause
            self.warning_collector.failed_groups_by_cause.setdefault(cause, {})[", ".join(keys)] = None
        return has_failed

    def record_failures_where(self, has_failed: BoolArray, error: BayesspecError) -> None:
        """Record `error` for the groups in the mask `has_failed`, or raise it if that is every group."""
        self.record_group_failures(dict.fromkeys(np.flatnonzero(has_failed).tolist(), error))

    def with_dataset(
        self,
        dataset: Dataset,
        graphs: Mapping[ModelName, ModelGraph] | None = None,
        context: AnalysisContext | None = None,
    ) -> Analysis:
        """Return a new analysis of `dataset` with unreported warnings. `graphs` and `context` default to this one's."""
        return Analysis(graphs or self.graphs, dataset, context or self.context, WarningCollector())

    @property
    def is_vectorized(self) -> bool:
        """Whether all groups can be fitted together: there is at most one, or every model is fully marginalized."""
        return len(self.dataset) <= 1 or not any(
            self.get_selected_plan(name).remaining_variables for name in self.graphs
        )

    def get_group_analysis(self, group_index: int) -> Analysis:
        """Return the cached analysis of the single `by` group at `group_index`."""
        if group_index not in self.group_analyses:
            dataset = self.dataset.select_groups(np.array([group_index]))
            self.group_analyses[group_index] = Analysis(self.graphs, dataset, self.context, self.warning_collector)
        return self.group_analyses[group_index]

    def evaluate_query(self, compute_result: Callable[[Analysis], ResultTable]) -> ResultTable:
        """Apply `compute_result` to all groups together if `is_vectorized`, and otherwise to one group at a time.

        In the second case, a group that fails is recorded for a warning and gets one empty row.
        """
        if self.is_vectorized:
            return compute_result(self)
        results = []
        errors_by_group: dict[int, BayesspecError] = {}
        for group_index in range(len(self.dataset)):
            try:
                result = compute_result(self.get_group_analysis(group_index))
                results.append(result.with_group_indices(np.full(len(result), group_index)))
            except (NoAnswer, MissingLevelError) as error:
                errors_by_group[group_index] = error
            if report_progress := self.context.settings.progress:
                report_progress((group_index + 1) / len(self.dataset))
        failed_groups = np.flatnonzero(self.record_group_failures(errors_by_group))
        if len(failed_groups):
            results.append(ResultTable(KeyedTable(failed_groups), {}, error=np.nan))
        return concatenate_results(results)
