"""Resolve the names of one model, compiling its definitions and priors on first use."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from bayesspec.data.computed_columns import ComputedColumnSource
from bayesspec.errors import SpecError, suggest_closest_name
from bayesspec.expressions import (
    Term,
    apply_operation,
    find_leaves,
    get_constant_value,
    iterate_subexpressions,
    rewrite_expression,
    to_expression,
)
from bayesspec.language import ast
from bayesspec.language.limits import LimitExceededError
from bayesspec.model import suggestions
from bayesspec.model.arguments import bind_arguments
from bayesspec.model.categorical import is_text
from bayesspec.model.data_bindings import SINGLE_ROW_TABLE, DataBindings
from bayesspec.model.distribution_compiler import DistributionClasses, compile_distribution_spec
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.error_collector import DeduplicatedSpecError, UndeclaredNameError
from bayesspec.model.expression_compiler import ExpressionCompiler
from bayesspec.model.graph import COLUMN_OPS, ColumnReduction, LatentVariable, SummaryStatistics, make_dimension_leaf
from bayesspec.model.tensors import ExpressionTensor, LookupTable, map_elements

MAX_DEFINITION_DEPTH = 50
"""Names that are being resolved at one time, each from the next. It keeps recursion within Python's limit."""

_MAX_LISTED_COLUMNS = 12  # Column names in the fix for a table that is used as a value.
_BUILT_IN_CONSTANTS = {"true": 1.0, "false": 0.0, "inf": math.inf, "pi": math.pi}
_SUMMARY_STATISTIC_NAMES = ("mean", "sum", "sd", "min", "max")


class ModelScope(ExpressionCompiler):
    """The compiler for the expressions of one model. `variables` gains each latent variable as it is resolved."""

    def __init__(
        self,
        tables: DataBindings,
        sections: ast.ModelSections,
        model_name: str | None,
        distribution_classes: DistributionClasses,
        resolve_reduction: Callable[[ColumnReduction], Term],
        query_names: Collection[str] = (),
        index_key_counts: Mapping[str, int] | None = None,
    ) -> None:
        """Create the root scope of a model.

        Parameters
        ----------
        tables
            The spec's data.
        sections
            The model's declarations, merged with the top-level ones.
        model_name
            The model's name, or None for the top level.
        distribution_classes
            The available distributions, by name.
        resolve_reduction
            Returns the expression for the `mean` or `sd` of a column.
        query_names
            The names of the spec's queries, for error messages.
        index_key_counts
            The number of index keys of each variable that is indexed in any model.
        """
        self.tables = tables
        self.sections = sections
        self.model_name = model_name
        self.distribution_classes = distribution_classes
        self._resolve_reduction = resolve_reduction
        self._query_names = query_names
        self._index_key_counts = index_key_counts or {}
        self.defines = {binding.name: binding for binding in sections.definitions}
        self.priors: dict[str, list[ast.PriorDeclaration]] = {}
        for prior in sections.priors:
            self.priors.setdefault(prior.name, []).append(prior)
        self.variables: dict[str, LatentVariable] = {}
        self._root_scope = self
        self._preferred_table: str | None = None
        self._overrides: Mapping[str, ExpressionTensor] = {}
        self._is_level_scope = False
        self.used_overrides: set[str] = set()
        """The overridden names that have been resolved in this scope."""
        self._value_cache: dict[str, ExpressionTensor] = {}
        self._resolution_stack: list[str] = []

    def derive_scope(
        self, preferred_table: str | None, overrides: Mapping[str, ExpressionTensor] | None = None
    ) -> ModelScope:
        """Return a copy in which ambiguous columns resolve to `preferred_table`, and `overrides` shadow other names.

        The copy shares `variables` with this scope.
        """
        scope = copy.copy(self)
        scope._preferred_table = preferred_table
        scope._overrides = overrides or {}
        scope.used_overrides = set()
        may_change_values = overrides or len(self.tables.named_tables) > 1
        scope._value_cache = {} if may_change_values else self._root_scope._value_cache
        return scope

    def resolve_name(self, name: ast.Name) -> ExpressionTensor:
        """Return the value of `name`, or raise `UndeclaredNameError`.

        The lookup order is overrides, priors, definitions, inline data, columns and built-in constants.
        """
        identifier = name.name
        tables = self.tables
        if identifier in self._overrides:
            self.used_overrides.add(identifier)
            return self._overrides[identifier]
        if name.owner is not None:
            return self._resolve_qualified_name(name, name.owner)
        if identifier in self.priors:
            return self.resolve_variable(name).to_tensor()
        if binding := self.defines.get(identifier) or tables.scalar_bindings.get(identifier):
            if identifier not in self._value_cache:
                value = self._resolve_with_cycle_check(name, lambda: self._compile_binding(binding))
                self._value_cache[identifier] = value
            return self._value_cache[identifier]
        if identifier in tables.inline_lists:
            return tables.inline_lists[identifier]
        if column := self._resolve_column(name):
            return column
        if identifier in _BUILT_IN_CONSTANTS:
            return to_expression(_BUILT_IN_CONSTANTS[identifier])
        raise UndeclaredNameError(f"the name `{identifier}` is not declared", name.span, self._suggest_fix(identifier))

    def _resolve_column(self, name: ast.Name) -> Term | None:
        """Return the column `name` of the preferred table or of the only table that has it, or None if none has.

        Raises `SpecError` if it is ambiguous.
        """
        columns = self.tables.find_columns_by_table(name.name)
        if self._preferred_table in columns:
            return columns[self._preferred_table]
        if len(columns) > 1:
            qualified_names = " or ".join(f"{table}.{name.name}" for table in columns)
            raise SpecError(f"several tables have a column `{name.name}`", name.span, f"Write {qualified_names}.")
        return next(iter(columns.values()), None)

    def is_declared(self, name: str) -> bool:
        """Return whether `name` is a prior, a definition or inline data. Columns of tables do not count."""
        namespaces = (self.priors, self.defines, self.tables.inline_lists, self.tables.scalar_bindings)
        return any(name in namespace for namespace in namespaces)

    def count_pooled_keys(self, name: ast.Name) -> int:
        """Return the number of index keys that `name` has in another model, or 0 if it is indexed in this one."""
        is_indexed = any(prior.index for prior in self.priors.get(name.name, ()))
        return 0 if is_indexed else self._index_key_counts.get(name.name, 0)

    def _suggest_fix(self, name: str) -> str:
        """Return the fix for the undeclared `name`, which may be a query, a table, a misspelling or a level's label."""
        tables = self.tables
        if name in self._query_names:
            return "That is the name of a query, which other queries cannot use. Repeat its expression here."
        if name in tables.named_tables:
            listed_columns = ", ".join(tables.sources[name].columns[:_MAX_LISTED_COLUMNS])
            return f"That is a whole table. Name one of its columns: {listed_columns}."
        sources = [tables.sources[table] for table in tables.named_tables]
        columns_by_table = {source.description: source.columns for source in sources}
        declared_names = [*self.priors, *self.defines, *tables.inline_lists, *tables.scalar_bindings]
        fix = suggestions.suggest_declaration(name, declared_names, columns_by_table)
        indexed_names = [variable_name for variable_name, priors in self.priors.items() if priors[0].index]
        is_in_query = self._preferred_table is None and not self._resolution_stack and self.variables
        if indexed_names and is_in_query and not suggestions.is_constant_alias(name):
            return f'{fix} For one level of an unknown, write {indexed_names[0]}["{name}"].'
        return fix

    def _resolve_qualified_name(self, name: ast.Name, table: str) -> ExpressionTensor:
        """Return the column `name` of `table`. If `table` is not declared, look for a column whose name has the dot."""
        named_tables = self.tables.named_tables
        if table not in named_tables:
            dotted_name = ast.Name(f"{table}.{name.name}", span=name.span)
            if any(self.tables.get_column(named_table, dotted_name.name) for named_table in named_tables):
                return self.resolve_name(dotted_name)
            fix = suggest_closest_name(table, named_tables, "tables")
            raise DeduplicatedSpecError(f"there is no table or model `{table}`", name.span, fix)
        if column := self.tables.get_column(table, name.name):
            return column
        fix = suggest_closest_name(name.name, self.tables.sources[table].columns, "columns")
        raise SpecError(f"`{table}` has no column `{name.name}`", name.span, fix)

    def _resolve_with_cycle_check[T](self, name: ast.Name, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, called with `name` on the resolution stack.

        Raises `SpecError` if `name` is already on the stack, or if its depth exceeds `MAX_DEFINITION_DEPTH`.
        """
        stack = self._resolution_stack
        if name.name in stack:
            cycle = stack[stack.index(name.name) :]
            cause = f"`{name.name}` is defined from itself: {' -> '.join([*cycle, name.name])}"
            fix = "Break the cycle, or rename one of them."
            if self.tables.find_columns_by_table(name.name):
                fix = f"Your own `{name.name}` hides the column of that name. Rename it."
            raise DeduplicatedSpecError(cause, name.span, fix, deduplication_key=frozenset(cycle))
        if len(stack) > MAX_DEFINITION_DEPTH:
            cause = f"more than {MAX_DEFINITION_DEPTH} names are each defined from the next, which is the limit"
            fix = "Combine some of the steps, or put each after those that it uses."
            raise LimitExceededError(cause, name.span, fix)
        stack.append(name.name)
        try:
            return compute()
        finally:
            stack.pop()

    def _compile_binding(self, binding: ast.Binding) -> ExpressionTensor:
        """Compile the value of `binding`. A `summary(...)` is validated and becomes a `sample` leaf."""
        node = binding.value
        if not (isinstance(node, ast.Call) and node.name == "summary"):
            return self.compile_value(node)
        arguments = bind_arguments(node, ["n"], _SUMMARY_STATISTIC_NAMES)
        statistics = {name: self.compile_scalar(argument) for name, argument in arguments.items()}
        if len(node.arguments) > 1 or {"mean", "sum"} <= statistics.keys():
            cause = "a `summary` names its statistics, with `mean` or `sum` but not both"
            raise SpecError(cause, node.span, "Write it as summary(n=10, mean=3.2, sd=1.1).")
        if find_leaves(statistics.values(), "unknown", "sample", "reduced", "dim"):
            raise SpecError("the statistics of a `summary` are numbers or columns", node.span)
        return Term("sample", value=SummaryStatistics(binding.name, tuple(statistics.items()), node.span))

    def resolve_variable(self, name: ast.Name) -> LatentVariable:
        """Return the latent variable `name`, compiling its prior in the root scope on first use."""
        if name.name not in self.variables:
            self.variables[name.name] = self._resolve_with_cycle_check(
                name, lambda: self._root_scope._declare_variable(self.priors[name.name])
            )
        return self.variables[name.name]

    def _declare_variable(self, priors: list[ast.PriorDeclaration]) -> LatentVariable:
        """Compile a variable from its `priors`: one default, such as `p[column]`, and any for single levels."""
        default_priors = [prior for prior in priors if all(isinstance(key, ast.Name) for key in prior.index)]
        if len(default_priors) != 1:
            fix = f"Declare it once, as in {priors[0].name}[column], for one unknown at each level of a column."
            raise SpecError(f"`{priors[0].name}` needs one prior that says how it is indexed", priors[-1].span, fix)
        default_prior = default_priors[0]
        index = tuple(self.resolve_dimension(key) for key in default_prior.index if isinstance(key, ast.Name))
        if len(set(index)) < len(index):
            raise SpecError("an index column is repeated", default_prior.index[-1].span)
        spec = self._derive_level_scope(index)._compile_prior(default_prior)
        level_priors = [prior for prior in priors if prior is not default_prior]
        if level_priors:
            spec = self._merge_level_priors(spec, index, level_priors)
        self._register_labels(spec, default_prior)
        return LatentVariable(default_prior.name, index, spec, self.model_name, default_prior.span)

    def _register_labels(self, spec: DistributionSpec, prior: ast.PriorDeclaration) -> None:
        """Record the labels that the lookups of `spec`, from `prior`, list in two Unicode forms between them."""
        labels_by_column: dict[Term, list[str]] = {}
        for expression in iterate_subexpressions(spec.get_expressions()):
            function = get_constant_value(expression.args[0]) if expression.op == "call" else None
            if isinstance(function, LookupTable):
                label_lists = zip(*function.listed_values, strict=True)
                for column, labels in zip(expression.args[1:], label_lists, strict=False):
                    labels_by_column.setdefault(column, []).extend(labels)
        for column_labels in labels_by_column.values():
            self.tables.label_variants.register_labels(column_labels, prior.span)

    def _derive_level_scope(self, index: tuple[str, ...]) -> ModelScope:
        """Return the scope for a prior with this `index`, in which each computed index column resolves to a leaf.

        Its definition cannot be substituted, because the columns in that definition vary within a level.
        """
        overrides = {}
        for table, source in self.tables.sources.items():
            for name in index:
                if isinstance(source, ComputedColumnSource) and name in source.computed_columns:
                    is_label = is_text(source.computed_columns[name].definition)
                    overrides[name] = make_dimension_leaf(name) if is_label else Term("number", value=(table, name))
        if not overrides:
            return self
        scope = self.derive_scope(self._preferred_table, overrides)
        scope._is_level_scope = True
        return scope

    def compile_label(self, node: ast.ExpressionNode) -> Term:
        """Compile `node` to a string constant or a `dim` leaf, ignoring the overrides of `_derive_level_scope`."""
        return self._root_scope.compile_label(node) if self._is_level_scope else super().compile_label(node)

    def _compile_prior(self, prior: ast.PriorDeclaration) -> DistributionSpec:
        """Compile the distribution of `prior`, with `dim` leaves for label columns. It must not use a `summary`."""
        spec = compile_distribution_spec(prior.distribution, self, self.distribution_classes)
        if find_leaves(spec.get_expressions(), "sample"):
            raise SpecError("a `summary` describes observations, so a prior cannot use it", spec.span)
        return spec.map_expressions(self.replace_labels_with_dimensions)

    def replace_labels_with_dimensions(self, expression: Term) -> Term:
        """Replace the label columns of `expression` by `dim` leaves, so that it can be evaluated per level."""

        def replace_label(subexpression: Term) -> Term:
            if subexpression.op != "label":
                return subexpression
            return make_dimension_leaf(self.tables.get_dimension_name(subexpression))

        return rewrite_expression(expression, replace_label)

    def _merge_level_priors(
        self, default_spec: DistributionSpec, index: tuple[str, ...], level_priors: list[ast.PriorDeclaration]
    ) -> DistributionSpec:
        """Return `default_spec` with each parameter replaced by a lookup over the dimensions in `index`.

        The lookup gives the constants of `level_priors` at their levels, and the default value at all others.
        """
        specs_by_level = {}
        for prior in level_priors:
            spec = self._compile_prior(prior)
            keys = [self.compile_label(key) for key in prior.index]
            if len(keys) != len(index) or any(key.op != "text" for key in keys):
                raise SpecError(f"this needs a label for each of: {', '.join(index)}", prior.span)
            _validate_level_prior(spec, default_spec)
            specs_by_level[tuple(key.value for key in keys)] = spec

        def build_lookup(default: Term, *level_elements: Term) -> Term:
            constants = (element.value for element in level_elements)
            table = LookupTable(dict(zip(specs_by_level, constants, strict=True)), self.tables.label_variants)
            return apply_operation("call", table, *map(make_dimension_leaf, index), default)

        values = {}
        for name, default_value in default_spec.parameter_values.items():
            level_values = (spec.parameter_values[name] for spec in specs_by_level.values())
            values[name] = map_elements(build_lookup, default_value, *level_values)
        return replace(default_spec, parameter_values=values)

    def resolve_dimension(self, name: ast.Name) -> str:
        """Return the dimension name of `name`, a stored or computed column. Otherwise raise `SpecError`."""
        table = next(iter(self.tables.find_columns_by_table(name.name)), SINGLE_ROW_TABLE)
        scope = self.derive_scope(table)
        scope.resolve_name(name)  # Reports an undeclared name as a misspelled column rather than an unquoted label.
        label = scope.compile_label(name)
        if label.op != "dim":
            raise SpecError(f"`{name.name}` must be a column or a list of labels", name.span)
        return str(label.value)

    def compile_operator_sequence(self, sequence: ast.OperatorSequence) -> ExpressionTensor:
        """Compile `sequence`, rejecting a product such as `x * x` in which the variable `x` shadows a column."""
        if "*" in sequence.operators:
            names = [node.name for node in sequence.operands if isinstance(node, ast.Name) and not node.owner]
            for name, occurrence_count in Counter(names).items():
                if occurrence_count > 1 and name in self.priors and self.tables.find_columns_by_table(name):
                    cause = f"the unknown `{name}` hides the column of that name, so this multiplies it by itself"
                    raise SpecError(cause, sequence.span, f"Rename the unknown, as in b_{name} * {name}.")
        return super().compile_operator_sequence(sequence)

    def get_category_labels(self, expression: Term) -> tuple[str, ...] | None:
        """Return the labels of the prior if `expression` is a scalar latent variable, and otherwise None."""
        if expression.op != "unknown" or expression.value.element:
            return None
        return self.variables[expression.value.name].prior.labels

    def compile_scope_call(self, call: ast.Call) -> ExpressionTensor:
        """Compile a `call` of `mean` or `sd` on a column. Raise `SpecError` for any other function."""
        if call.name in ("mean", "sd"):
            column = self._root_scope.compile_numeric(bind_arguments(call, ["column"])["column"])
            return map_elements(lambda element: self._compile_reduction(call, element), column)
        if call.name in self.distribution_classes:
            fix = "Give it a name under `prior`, and use that name here."
            raise SpecError(f"`{call.name}` is a distribution, where a number is needed", call.span, fix)
        raise self.make_undefined_function_error(call, ["mean", "sd"])

    def _compile_reduction(self, call: ast.Call, expression: Term) -> Term:
        """Return the `mean` or `sd`, as `call` names it, of `expression`, which may use only one table's columns."""
        table_names = {leaf.value[0] for leaf in find_leaves([expression], *COLUMN_OPS)}
        if len(table_names) != 1 or find_leaves([expression], "unknown", "sample", "dim"):
            cause = f"here `{call.name}` reduces a column of one table"
            raise SpecError(cause, call.span, "Ask about unknowns under `queries`.")
        return self._resolve_reduction(ColumnReduction(call.name, expression, table_names.pop()))


def _validate_level_prior(spec: DistributionSpec, default_spec: DistributionSpec) -> None:
    """Raise `SpecError` unless `spec` is non-composite, constant, and like `default_spec` in class, names and shape."""
    has_same_structure = (
        spec.distribution_class is default_spec.distribution_class
        and spec.parameter_values.keys() == default_spec.parameter_values.keys()
        and spec.shape == default_spec.shape
    )
    if not has_same_structure or spec.components or any(expression.leaves for expression in spec.get_expressions()):
        cause = "one level's prior must be written like that of the others, with constants as its parameters"
        raise SpecError(cause, spec.span)
