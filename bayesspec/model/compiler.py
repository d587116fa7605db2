"""Compile the AST of a spec into one validated graph per model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from bayesspec.distributions import Flat, LogFlat
from bayesspec.errors import SpecError
from bayesspec.expressions import ONE, Term, apply_operation, build_presence_conditions, find_leaves, to_expression
from bayesspec.expressions.pattern_matching import build_conditional
from bayesspec.language import ast
from bayesspec.language.limits import LimitExceededError
from bayesspec.model.categorical import build_category_code, decode_category, find_label_index, is_text
from bayesspec.model.data_bindings import SINGLE_ROW_TABLE, DataBindings, get_declared_names, iterate_name_nodes
from bayesspec.model.distribution_compiler import DistributionClasses, compile_distribution_spec
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.error_collector import ErrorCollector, UndeclaredNameError
from bayesspec.model.graph import (
    COLUMN_OPS,
    ColumnReduction,
    LatentVariable,
    LikelihoodFactor,
    ModelGraph,
    find_dimensions,
    find_variable_names,
)
from bayesspec.model.scope import ModelScope
from bayesspec.model.tensors import ExpressionTensor, flatten_elements, format_shape, get_tensor_shape

MAX_MODELS = 300
"""Candidate models in one spec. Each is compiled and fitted separately."""


@dataclass(frozen=True, eq=False)
class CompiledModels:
    """The graph and the scope of each model, by name. A spec without a `models` section has one model, named None."""

    graphs: Mapping[str | None, ModelGraph]
    scopes: Mapping[str | None, ModelScope]
    tables: DataBindings
    group_columns: tuple[str, ...]
    """The `by` columns."""
    table_filters: Mapping[str, Term]
    """The `where` condition of each table, or `ONE`."""

    def get_likelihood_factors(self) -> list[LikelihoodFactor]:
        """Return the likelihood factors of all models."""
        return [factor for graph in self.graphs.values() for factor in graph.likelihood_factors]


def compile_models(
    spec: ast.Spec,
    tables: DataBindings,
    distribution_classes: DistributionClasses,
    evaluate_reduction: Callable[[ColumnReduction, Term], Term],
    error_collector: ErrorCollector,
) -> CompiledModels:
    """Compile every model of a spec.

    Parameters
    ----------
    spec
        The parsed spec.
    tables
        Its opened data. Each table's `where` condition is set as the row filter of its source.
    distribution_classes
        The available distributions, by name.
    evaluate_reduction
        Returns the expression for a reduction, such as ``mean(x)``, over the rows that satisfy a condition.
    error_collector
        Receives the errors. The result omits the statements that failed, so the caller must raise them.
    """
    if len(spec.candidate_models) > MAX_MODELS:
        cause = f"there are more than {MAX_MODELS} models, which is the limit"
        fix = "To compare many values of a constant, use `sensitivity`."
        raise LimitExceededError(cause, spec.candidate_models[-1].span, fix)
    table_filters: dict[str, Term] = dict.fromkeys(tables.sources, ONE)
    query_names = [query.name for query in spec.queries]
    key_counts = _count_index_keys(spec)

    def resolve_reduction(reduction: ColumnReduction) -> Term:
        if tables.open_errors:
            return Term("reduced", value=reduction)
        return evaluate_reduction(reduction, table_filters[reduction.table])

    def create_scope(sections: ast.ModelSections, name: str | None) -> ModelScope:
        return ModelScope(tables, sections, name, distribution_classes, resolve_reduction, query_names, key_counts)

    error_collector.errors += tables.open_errors
    top_level_scope = create_scope(spec.sections, None)
    for table, condition in tables.filters.items():
        with error_collector.capture_errors():
            table_filters[table] = _compile_table_filter(condition, table, top_level_scope)
            tables.sources[table].set_row_filter(table_filters[table])
    group_columns: list[str] = []
    for column in spec.by:
        with error_collector.capture_errors():
            group_columns.append(top_level_scope.resolve_dimension(column))

    scopes: dict[str | None, ModelScope] = {
        model.name: create_scope(_merge_sections(spec.sections, model.sections), model.name)
        for model in spec.candidate_models
    }
    scopes = scopes or {None: top_level_scope}
    graphs = _build_graphs(spec, scopes, error_collector)
    graphs = _align_complete_rows(graphs, tables, tuple(group_columns))
    return CompiledModels(graphs, scopes, tables, tuple(dict.fromkeys(group_columns)), table_filters)


def _count_index_keys(spec: ast.Spec) -> dict[str, int]:
    """Return the number of index keys of each variable that is indexed in any model of `spec`."""
    all_sections = [spec.sections, *(model.sections for model in spec.candidate_models)]
    return {prior.name: len(prior.index) for sections in all_sections for prior in sections.priors if prior.index}


def _compile_table_filter(node: ast.ExpressionNode, table: str, scope: ModelScope) -> Term:
    """Compile the `where` argument `node` in `scope`. Raise `SpecError` unless it uses only columns of `table`."""
    condition = scope.derive_scope(table).compile_scalar(node)
    if any(leaf.op not in COLUMN_OPS or leaf.value[0] != table for leaf in condition.leaves):
        raise SpecError("`where` is a condition on the columns of its own table", node.span)
    return condition & ONE


def _build_graphs(
    spec: ast.Spec, scopes: Mapping[str | None, ModelScope], error_collector: ErrorCollector
) -> dict[str | None, ModelGraph]:
    """Build the graph of each of `scopes`, with its prior weight from `spec`, adding errors to `error_collector`."""
    graphs = {name: _build_graph(scope, error_collector) for name, scope in scopes.items()}
    if not spec.by:
        for graph in graphs.values():
            for variable in graph.variables.values():
                with error_collector.capture_errors():
                    _validate_prior_index(variable)
    for model in spec.candidate_models:
        with error_collector.capture_errors():
            weight = scopes[model.name].evaluate_constant(model.weight) if model.weight else 1.0
            if model.weight and not 0 < weight < float("inf"):
                raise SpecError(f"a model's weight is a positive number, and this is {weight:g}", model.weight.span)
            graphs[model.name] = replace(graphs[model.name], prior_weight=weight)
    return graphs


def _validate_prior_index(variable: LatentVariable) -> None:
    """Raise `SpecError` if `variable` has no index but its prior varies with a dimension."""
    if not variable.index and (dimensions := find_dimensions(variable.prior.get_expressions())):
        name = variable.name
        cause = f"the prior of `{name}` differs with `{dimensions[0]}`, but there is only one `{name}`"
        raise SpecError(cause, variable.prior.span, f"Declare one for each level: {name}[{dimensions[0]}].")


def _merge_sections(base: ast.ModelSections, overrides: ast.ModelSections) -> ast.ModelSections:
    """Append `overrides` to `base`, dropping the entries of `base` for the names that it declares or observes."""
    declared_names = get_declared_names(overrides)
    observed_names = {likelihood.observed for likelihood in overrides.likelihoods}
    definitions = (binding for binding in base.definitions if binding.name not in declared_names)
    priors = (prior for prior in base.priors if prior.name not in declared_names)
    likelihoods = (likelihood for likelihood in base.likelihoods if likelihood.observed not in observed_names)
    return ast.ModelSections(
        definitions=(*definitions, *overrides.definitions),
        priors=(*priors, *overrides.priors),
        likelihoods=(*likelihoods, *overrides.likelihoods),
    )


def _build_graph(scope: ModelScope, error_collector: ErrorCollector) -> ModelGraph:
    """Compile the declarations and likelihoods of `scope` into a graph, adding errors to `error_collector`."""
    declarations: list[ast.Binding | ast.PriorDeclaration] = [*scope.sections.definitions, *scope.sections.priors]
    for declaration in declarations:
        with error_collector.capture_errors():
            _reject_duplicate_declaration(declaration, scope)
            scope.resolve_name(ast.Name(declaration.name, span=declaration.span))
    for binding in scope.tables.scalar_bindings.values():
        with error_collector.capture_errors():
            value = scope.resolve_name(ast.Name(binding.name, span=binding.span))
            if find_variable_names(flatten_elements(value)):
                raise SpecError(f"`{binding.name}` depends on unknowns, so it belongs under `define`", binding.span)
    factors: list[LikelihoodFactor] = []
    for likelihood in scope.sections.likelihoods:
        with error_collector.capture_errors():
            factor = compile_likelihood_factor(likelihood, scope)
            factors.append(_mark_already_observed_rows(factors, factor))
    if any(isinstance(error, UndeclaredNameError) for error in error_collector.errors):
        _collect_undeclared_names(scope, error_collector)
    return ModelGraph(scope.model_name, dict(scope.variables), tuple(factors))


def _mark_already_observed_rows(earlier_factors: list[LikelihoodFactor], factor: LikelihoodFactor) -> LikelihoodFactor:
    """Return `factor` with `already_observed_rows` set to the rows that overlapping `earlier_factors` cover.

    A factor overlaps if it observes the same value, shares a latent variable, and has no latent condition.
    """
    variable_names = set(find_variable_names(factor.get_expressions()))
    row_filters = [
        earlier.row_filter
        for earlier in earlier_factors
        if (earlier.name, earlier.observed) == (factor.name, factor.observed)
        and earlier.latent_condition is ONE
        and variable_names.intersection(find_variable_names(earlier.get_expressions()))
    ]
    return replace(factor, already_observed_rows=apply_operation("or", *row_filters))


def _reject_duplicate_declaration(declaration: ast.Binding | ast.PriorDeclaration, scope: ModelScope) -> None:
    """Raise `SpecError` if `scope` also has the name of `declaration` under `data` or, for a prior, under `define`."""
    name = declaration.name
    section = "prior" if isinstance(declaration, ast.PriorDeclaration) else "define"
    is_in_data = name in scope.tables.inline_lists or name in scope.tables.scalar_bindings
    if is_in_data or (section == "prior" and name in scope.defines):
        cause = f"`{name}` is declared twice: under `{'data' if is_in_data else 'define'}` and under `{section}`"
        raise SpecError(cause, declaration.span, "Rename one of them.")


def _collect_undeclared_names(scope: ModelScope, error_collector: ErrorCollector) -> None:
    """Add an error to `error_collector` for every undeclared name in the sections of `scope`.

    Compiling a statement stops at its first error, so it reports only one.
    """
    for name in iterate_name_nodes(scope.sections):
        if not scope.is_declared(name.name) and name.name not in scope.distribution_classes and not name.owner:
            with error_collector.capture_errors():
                scope.resolve_name(name)


def _find_referenced_tables(expressions: list[Term]) -> list[str]:
    """Return the distinct tables whose columns `expressions` use, directly or in a `summary`."""
    statistics = [statistic for leaf in find_leaves(expressions, "sample") for _, statistic in leaf.value.statistics]
    return list(dict.fromkeys(leaf.value[0] for leaf in find_leaves(expressions + statistics, *COLUMN_OPS)))


def compile_likelihood_factor(declaration: ast.LikelihoodDeclaration, scope: ModelScope) -> LikelihoodFactor:
    """Compile and validate the likelihood `declaration` in `scope`, on the table of its observed value."""
    name = declaration.observed
    observed, is_computed_label = _compile_observed_value(name, scope)
    table = next(iter(_find_referenced_tables(flatten_elements(observed))), SINGLE_ROW_TABLE)
    scope = scope.derive_scope(table)
    spec = compile_distribution_spec(declaration.distribution, scope, scope.distribution_classes, allow_censored=True)
    if any(leaf_spec.distribution_class in (Flat, LogFlat) for leaf_spec in spec.iterate_leaf_specs()):
        raise SpecError("this is an improper prior, so it cannot describe data", spec.span)
    if len(spec.shape) == 1 and isinstance(observed, Term) and observed in scope.tables.inline_items:
        # For a vector distribution, a flat inline list is one observation.
        observed = scope.compile_array(name, 1)
        table = SINGLE_ROW_TABLE
    _validate_observed_shape(name, observed, spec)
    if is_computed_label and not spec.labels:
        raise SpecError(f"`{name.name}` is a text, and its distribution describes numbers", name.span)
    if spec.labels and isinstance(observed, Term):
        observed = _encode_observed_category(observed, spec.labels, name, table, scope)
    condition = scope.compile_scalar(declaration.condition) & ONE if declaration.condition else ONE
    if find_leaves([*spec.get_expressions(), condition], "sample"):
        raise SpecError("a `summary` is allowed only on the left of a likelihood line", declaration.span)
    row_filter, latent_condition = _classify_condition(condition)
    factor = LikelihoodFactor(
        name.name,
        table,
        observed,
        spec,
        declaration,
        row_filter,
        latent_condition=latent_condition,
        nonnegative_variables=_find_nonnegative_variables(spec, scope),
    )
    _validate_single_table(factor, scope.tables)
    return factor


def _compile_observed_value(name: ast.Name, scope: ModelScope) -> tuple[ExpressionTensor, bool]:
    """Compile the observed `name` in `scope`. Return its value, and whether it is a label computed by `where`.

    Raises `SpecError` if the value depends on a latent variable.
    """
    observed = scope.compile_value(name)
    is_computed_label = isinstance(observed, Term) and observed.op == "where" and is_text(observed)
    if not is_computed_label:
        observed = scope.compile_numeric(name)
    if find_variable_names(flatten_elements(observed)):
        fix = "The left of a likelihood line is data. An unknown gets its distribution under `prior`."
        if scope.tables.find_columns_by_table(name.name):
            fix = f"Your own `{name.name}` hides the column of that name. Rename it."
        raise SpecError(f"`{name.name}` depends on an unknown, so it cannot be observed", name.span, fix)
    return observed, is_computed_label


def _validate_observed_shape(name: ast.Name, observed: ExpressionTensor, spec: DistributionSpec) -> None:
    """Raise `SpecError` at `name` unless one row of `observed` has the shape of one value of `spec`."""
    observed_shape = get_tensor_shape(observed)
    if observed_shape == spec.shape:
        return
    cause = (
        f"each row of `{name.name}` has {format_shape(observed_shape)} entries, "
        f"and its distribution describes {format_shape(spec.shape)}"
    )
    is_constant = not find_leaves(flatten_elements(observed), *COLUMN_OPS)
    raise SpecError(cause, name.span, "A list of observations belongs under `data`." if is_constant else None)


def _classify_condition(condition: Term) -> tuple[Term, Term]:
    """Return (row filter, latent condition): `condition` is the first if it uses only columns. The other is `ONE`."""
    if all(leaf.op in COLUMN_OPS for leaf in condition.leaves):
        return condition, ONE
    return ONE, condition


def _find_nonnegative_variables(spec: DistributionSpec, scope: ModelScope) -> frozenset[Term]:
    """Return the latent variable leaves in `spec` whose priors in `scope` provably exclude negative values."""
    nonnegative_leaves = []
    for leaf in find_leaves(spec.get_expressions(), "unknown"):
        lower, _ = scope.variables[leaf.value.name].prior.get_support()
        if (lower >= 0) is ONE:
            nonnegative_leaves.append(leaf)
    return frozenset(nonnegative_leaves)


def _validate_single_table(factor: LikelihoodFactor, tables: DataBindings) -> None:
    """Raise `SpecError` if `factor` uses a column or a dimension that is not in its own table in `tables`."""
    expressions = factor.get_expressions()
    column_leaves = find_leaves([*expressions, factor.row_filter], *COLUMN_OPS)
    foreign_columns = [leaf.value[1] for leaf in column_leaves if leaf.value[0] != factor.table]
    foreign_columns += [name for name in find_dimensions(expressions) if not tables.get_column(factor.table, name)]
    if foreign_columns:
        cause = f"`{factor.name}` and `{foreign_columns[0]}` are used on one line, but they do not have the same rows"
        raise SpecError(cause, factor.syntax.span, "Give inline lists one length, or take both from one table.")


def _encode_observed_category(
    observed: Term, labels: tuple[str, ...], name: ast.Name, table: str, scope: ModelScope
) -> Term:
    """Return the 1-based code among `labels` of `observed`, the value of `name` in `scope` on the rows of `table`.

    A number that is not a stored column is already a code, unless `labels` are themselves numbers.
    """
    if observed.op == "number":
        return build_category_code(observed, labels)
    if observed.op == "sample":
        return observed
    if not is_text(observed) and decode_category(observed, labels) is observed:
        return observed
    label = scope.compile_label(name)
    if label.op == "text":
        return to_expression(find_label_index(label.value, labels, name.span) + 1)
    return build_category_code(Term("label", value=(table, name.name)), labels)


def _build_non_missing_conditions(
    factor: LikelihoodFactor, tables: DataBindings, group_columns: tuple[str, ...]
) -> list[Term]:
    """Return the conditions that a row has values in `group_columns` and the columns of `tables` that `factor` uses."""
    statistics = dict(factor.summary_statistics.statistics) if factor.summary_statistics else {}
    sd = statistics.pop("sd", ONE)
    expressions = factor.get_expressions()
    required_values = [expression for expression in expressions if expression is not sd]
    dimensions = [*find_dimensions(expressions), *group_columns]
    label_columns = [tables.get_column(factor.table, dimension, "label") for dimension in dimensions]
    conditions = build_presence_conditions([*required_values, factor.row_filter, *filter(None, label_columns)])
    # A single observation has no standard deviation, so `sd` may be missing where `n` is at most 1.
    sd_columns = find_leaves([sd], *COLUMN_OPS)
    return conditions + [apply_operation("present", column) | (statistics["n"] <= 1) for column in sd_columns]


def _align_complete_rows(
    graphs: dict[str | None, ModelGraph], tables: DataBindings, group_columns: tuple[str, ...]
) -> dict[str | None, ModelGraph]:
    """Return `graphs` with each factor's `non_missing_condition` set, from the columns of `tables` and `group_columns`.

    A row with a missing value is excluded for an observed name in all models, so that their evidence is comparable.
    """
    # The non-missing conditions of all models, by table and observed name, and then by row filter.
    required_conditions: dict[tuple[str, str], dict[Term, list[Term]]] = {}
    for graph in graphs.values():
        for factor in graph.likelihood_factors:
            conditions_by_filter = required_conditions.setdefault((factor.table, factor.name), {})
            conditions = _build_non_missing_conditions(factor, tables, group_columns)
            conditions_by_filter.setdefault(factor.row_filter, []).extend(conditions)

    def align_factor(factor: LikelihoodFactor, graph: ModelGraph) -> LikelihoodFactor:
        conditions_by_filter = required_conditions[factor.table, factor.name]
        conditions = list(conditions_by_filter[factor.row_filter])
        model_filters = {other.row_filter for other in graph.likelihood_factors if other.name == factor.name}
        for row_filter, filter_conditions in conditions_by_filter.items():
            if row_filter not in model_filters:
                conditions += build_presence_conditions([row_filter])
                conditions.append(build_conditional(row_filter, apply_operation("and", *filter_conditions), ONE))
        return replace(factor, non_missing_condition=apply_operation("and", *dict.fromkeys(conditions)))

    aligned_graphs = {}
    for name, graph in graphs.items():
        factors = tuple(align_factor(factor, graph) for factor in graph.likelihood_factors)
        aligned_graphs[name] = replace(graph, likelihood_factors=factors)
    return aligned_graphs
