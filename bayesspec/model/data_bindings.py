"""Open the tables of a spec's `data` section, and resolve its names to columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path

from bayesspec.data import ArraySource, Request, Source, SourceKind, find_column
from bayesspec.data.cell_parsing import DECIMAL_COMMA_FORMAT, DECIMAL_POINT_FORMAT, MISSING_MARKERS
from bayesspec.data.computed_columns import ComputedColumnSource
from bayesspec.data.files import READ_SOURCE_KIND
from bayesspec.errors import Span, SpecError, suggest_closest_name
from bayesspec.expressions import ONE, Term
from bayesspec.expressions.aggregates import count
from bayesspec.language import ast
from bayesspec.language.loader import TABLE_SUFFIXES
from bayesspec.model.categorical import LabelVariants
from bayesspec.model.tensors import ExpressionTensor, ExpressionVector, validate_tensor_size

SINGLE_ROW_TABLE = "one value"
"""The name of the one-row table on which a constant or a constant `summary` is observed."""
_MAX_LISTED_NAMES = 4  # Names in the description of an inline table, which messages quote.


@dataclass
class DataBindings:
    """The data sources of a spec by table name, and the names that its `data` section binds."""

    sources: dict[str, Source] = field(default_factory=dict)
    named_tables: list[str] = field(default_factory=list)
    """The tables that the spec declares, whose columns are names in it. The other sources hold inline data."""
    filters: dict[str, ast.ExpressionNode] = field(default_factory=dict)
    """The `where` argument of each table that has one."""
    inline_lists: dict[str, ExpressionTensor] = field(default_factory=dict)
    """Inline lists, as column leaves. Lists of equal length share a table."""
    inline_items: dict[Term, list[ast.ExpressionNode]] = field(default_factory=dict)
    """The literal nodes of each inline column."""
    scalar_bindings: dict[str, ast.Binding] = field(default_factory=dict)
    """Constants and summaries."""
    open_errors: list[SpecError] = field(default_factory=list)
    """Errors from opening a table, which is then replaced by an empty placeholder."""
    date_columns: list[Term] = field(default_factory=list)
    """The columns that are compared with dates."""
    file_openers: dict[str, Callable[[Path], Source]] = field(default_factory=dict)
    """For a table from `read`, a function that opens one of its files alone, with the same options."""
    label_variants: LabelVariants = field(default_factory=LabelVariants)
    _dimension_names: dict[tuple[str, str], str] = field(default_factory=dict)

    def add_table(self, name: str, source: Source) -> None:
        """Register `source` as the declared table `name`."""
        self.sources[name] = source
        self.named_tables.append(name)

    def find_columns_by_table(self, name: str) -> dict[str, Term]:
        """Return the leaf for the column `name` in each declared table that has it, keyed by table name."""
        return {table: column for table in self.named_tables if (column := self.get_column(table, name))}

    def get_column(self, table: str, name: str, column_type: str = "number") -> Term | None:
        """Return a leaf of `column_type`, "number" or "label", for the column `name` of `table`, or None if absent.

        The first `name` that resolves to a column becomes its dimension name.
        """
        source = self.sources[table]
        if table in self.named_tables:
            column_name = find_column(source, name)
        else:
            column_name = name if name in source.columns else None
        if column_name is None:
            return None
        self._dimension_names.setdefault((table, column_name), name)
        return Term(column_type, value=(table, column_name))

    def get_dimension_name(self, column: Term) -> str:
        """Return the name by which the spec first referred to the leaf `column`. Results use that name."""
        return self._dimension_names[column.value]

    def add_computed_labels(self, table: str, name: str, definition: Term, span: Span) -> None:
        """Add a label column `name` to `table`, computed from its other columns by `definition`.

        Raises `SpecError` at `span` if `name` is a stored column, or already has a different definition.
        """
        source = self.sources[table]
        if not isinstance(source, ComputedColumnSource):
            source = ComputedColumnSource(source)
            self.sources[table] = source
        if name not in source.columns:
            source.add_column(name, definition)
        if name not in source.computed_columns:
            raise SpecError(f"your own `{name}` hides the column of that name", span, "Rename it.")
        if source.computed_columns[name].definition is not definition:
            cause = f"`{name}` names levels, so its definition cannot change within a run"
            raise SpecError(cause, span, "Give each version a name of its own, or run the spec again with --set.")
        self._dimension_names[table, name] = name

    def is_text_column(self, expression: Term) -> bool:
        """Return whether `expression` is a column that contains labels and no numbers.

        This may scan the table, so call it only where the column's use does not determine its type.
        """
        if expression.op != "number":
            return False
        label_column = Term("label", value=expression.value)
        source = self.sources[expression.value[0]]
        # A numeric column is usually evident from the first batch, and grouping by it would take memory per row.
        first_batch = next(iter(source.batches([label_column], ONE)), {label_column: ()})
        if _has_number(first_batch[label_column]):
            return False
        counts = source.aggregate([label_column], [count()], ONE)
        labels = set(counts.keys[label_column]) - set(MISSING_MARKERS)
        return bool(labels) and not _has_number(labels)

    def get_all_names(self) -> list[str]:
        """Return the names of the inline lists, the scalar bindings and the columns of the declared tables."""
        column_names = (name for table in self.named_tables for name in self.sources[table].columns)
        return [*self.inline_lists, *self.scalar_bindings, *column_names]

    def close(self) -> None:
        """Close every source."""
        for source in self.sources.values():
            source.close()


def _has_number(labels: Iterable[str]) -> bool:
    """Return whether any non-missing one of `labels` parses as a number, with a decimal point or a decimal comma."""
    return any(
        DECIMAL_POINT_FORMAT.parse_number(label) is not None or DECIMAL_COMMA_FORMAT.parse_number(label) is not None
        for label in set(labels) - set(MISSING_MARKERS)
    )


SourceOpener = Callable[[ast.Call, Path], Source]
"""Opens the source for a call such as `read(...)`, resolving relative paths against a directory."""


def open_tables(
    spec: ast.Spec,
    source_kinds: Mapping[str, SourceKind],
    base_directory: Path,
    databases: Mapping[str, str],
    replacement: Callable[[ast.Call | None, SourceOpener], Source] | None = None,
) -> DataBindings:
    """Open the tables and register the inline data of a spec. The caller must close the result.

    Parameters
    ----------
    spec
        The parsed spec.
    source_kinds
        The available source functions, such as `read`, by name.
    base_directory
        The directory against which relative paths are resolved.
    databases
        The databases that `sql` may use, by name.
    replacement
        Returns a source to use instead of the spec's only table, given that table's call and an opener. If the spec
        has no table, the call is None, and the source's columns replace the inline data of the same names.
    """
    tables = DataBindings({SINGLE_ROW_TABLE: ArraySource(SINGLE_ROW_TABLE, {"": [0.0]})})
    calls, inline_bindings = _partition_bindings(spec.data, source_kinds)
    undeclared_names = _find_undeclared_names(spec)
    required_columns = undeclared_names if calls else undeclared_names | {binding.name for binding in inline_bindings}
    openers_by_source_id: dict[int, Callable[[Path], Source]] = {}

    def open_call(call: ast.Call, directory: Path) -> Source:
        source_kind = source_kinds[call.name]
        request = _build_source_request(call, source_kind, required_columns, directory, databases)
        source = source_kind.open(request)
        if source_kind is READ_SOURCE_KIND:
            openers_by_source_id[id(source)] = partial(_open_file, request)
        return source

    def open_table(call: ast.Call) -> Source:
        return replacement(call, open_call) if replacement else open_call(call, base_directory)

    if replacement and len(calls) > 1:
        cause = f"the data given replace a spec's one table, and this spec has {len(calls)}: {', '.join(calls)}"
        raise SpecError(cause, fix="Change the paths in the spec instead.")
    try:
        _add_declared_tables(calls, open_table, required_columns, tables)
        if replacement and not calls:
            replacement_source = replacement(None, open_call)
            tables.add_table("data", replacement_source)
            inline_bindings = _filter_unreplaced_bindings(inline_bindings, replacement_source, undeclared_names)
        _add_inline_bindings(inline_bindings, tables)
    except BaseException:
        tables.close()
        raise
    for name, source in tables.sources.items():
        if id(source) in openers_by_source_id:
            tables.file_openers[name] = openers_by_source_id[id(source)]
    return tables


def _partition_bindings(
    bindings: tuple[ast.Binding, ...], source_kinds: Mapping[str, SourceKind]
) -> tuple[dict[str, ast.Call], list[ast.Binding]]:
    """Split `bindings` into the calls of `source_kinds`, by table name, and the remaining inline bindings."""
    calls = {
        binding.name: binding.value
        for binding in bindings
        if isinstance(binding.value, ast.Call) and binding.value.name in source_kinds
    }
    return calls, [binding for binding in bindings if binding.name not in calls]


def _add_declared_tables(
    calls: Mapping[str, ast.Call],
    open_table: Callable[[ast.Call], Source],
    required_columns: frozenset[str],
    tables: DataBindings,
) -> None:
    """Open each of `calls` with `open_table`, and add it to `tables` with its `where` filter.

    If the only table fails to open, record the error and add an empty table with `required_columns`, so that the rest
    of the spec can still be validated.
    """
    for name, call in calls.items():
        try:
            tables.add_table(name, open_table(call))
        except SpecError as error:
            if len(calls) > 1:
                raise
            tables.open_errors.append(error)
            tables.add_table(name, ArraySource(name, dict.fromkeys(required_columns, ())))
        tables.filters.update((name, keyword.value) for keyword in call.keywords if keyword.name == "where")


def _open_file(request: Request, path: Path) -> Source:
    """Open the file at `path` with the options of `request`, a call of `read`."""
    return READ_SOURCE_KIND.open(replace(request, arguments=[str(path.absolute())]))


def _filter_unreplaced_bindings(
    bindings: list[ast.Binding], source: Source, undeclared_names: frozenset[str]
) -> list[ast.Binding]:
    """Return the inline `bindings` that no column of `source` replaces.

    Raises `SpecError` if only some lists of one length are replaced, since those form a table, or if `source` would be
    unused: it replaces nothing, and there are no `undeclared_names` for it to supply.
    """

    def get_length(binding: ast.Binding) -> int | None:
        return len(binding.value.items) if isinstance(binding.value, ast.ListLiteral) else None

    unreplaced_bindings = [binding for binding in bindings if not find_column(source, binding.name)]
    replaced_lengths = {get_length(binding) for binding in bindings if find_column(source, binding.name)}
    if replaced_lengths or undeclared_names:
        replaced_lengths.discard(None)
        missing_bindings = [binding for binding in unreplaced_bindings if get_length(binding) in replaced_lengths]
    else:
        missing_bindings = unreplaced_bindings
    if missing_bindings:
        missing = missing_bindings[0]
        cause = f"{source.description} has no column `{missing.name}` to replace this"
        raise SpecError(cause, missing.span, suggest_closest_name(missing.name, source.columns, "columns"))
    return unreplaced_bindings


def _add_inline_bindings(bindings: list[ast.Binding], tables: DataBindings) -> None:
    """Add `bindings` to `tables`: lists as columns of one table per length, and other values as scalar bindings."""
    columns_by_length: dict[int, dict[str, list[ast.ExpressionNode]]] = {}
    for binding in bindings:
        value = binding.value
        if isinstance(value, ast.ListLiteral):
            columns = columns_by_length.setdefault(len(value.items), {})
            tables.inline_lists[binding.name] = _register_inline_list(binding.name, list(value.items), columns, tables)
        elif isinstance(value, ast.Text) and value.value.lower().endswith(TABLE_SUFFIXES):
            fix = f"Write read({value.span.text}). Its columns then become names."
            raise SpecError(f"`{binding.name}` is a text, not a table", value.span, fix)
        else:
            tables.scalar_bindings[binding.name] = binding
    for length, columns in columns_by_length.items():
        table = _get_inline_table_name(length)
        tables.sources[table] = _build_inline_source(columns)
        for name in columns:
            tables.get_column(table, name)  # Records the dimension name.


def _build_inline_source(columns: Mapping[str, list[ast.ExpressionNode]]) -> ArraySource:
    """Build an in-memory source from the literal nodes in `columns`, keeping their spans for error messages."""
    texts = {name: list(map(get_literal_text, items)) for name, items in columns.items()}
    spans = {name: [item.span for item in items] for name, items in columns.items()}
    binding_names = list(dict.fromkeys(name.partition("[")[0] for name in columns))
    listed_names = ", ".join(binding_names[:_MAX_LISTED_NAMES])
    if len(binding_names) > _MAX_LISTED_NAMES:
        listed_names += ", …"
    return ArraySource(f"the inline data ({listed_names})", texts, spans)


def _get_inline_table_name(length: int) -> str:
    """Return the name of the table that holds the inline lists of `length` items."""
    return f"lists of length {length}"


def _register_inline_list(
    name: str, items: list[ast.ExpressionNode], columns: dict[str, list[ast.ExpressionNode]], tables: DataBindings
) -> ExpressionTensor:
    """Add the `items` of the list `name` to `columns` and to the inline items of `tables`, and return its column leaf.

    A list of equal-length lists becomes the columns `name[1]`, `name[2]`, ..., and the result is a vector of leaves.
    """
    if not items or not isinstance(items[0], ast.ListLiteral):
        columns[name] = items
        leaf = Term("number", value=(_get_inline_table_name(len(items)), name))
        tables.inline_items[leaf] = items
        return leaf
    column_count = len(items[0].items)
    validate_tensor_size((column_count,), items[0].span)
    rows = []
    for item in items:
        if not isinstance(item, ast.ListLiteral) or len(item.items) != column_count or not column_count:
            raise SpecError(f"the rows of `{name}` differ in length: the first has {column_count} entries", item.span)
        rows.append(item.items)
    elements = (
        _register_inline_list(f"{name}[{index + 1}]", [row[index] for row in rows], columns, tables)
        for index in range(column_count)
    )
    return ExpressionVector(tuple(elements))


def get_literal_text(item: ast.ExpressionNode) -> str:
    """Return the text of `item`, a number, a label or a bare name in a data list. Otherwise raise `SpecError`."""
    match item:
        case ast.Number(text=text) | ast.Text(value=text) | ast.Name(name=text, owner=None):
            return text
    raise SpecError("a list under `data` holds plain numbers and labels", item.span, "Do arithmetic under `define`.")


def _build_source_request(
    call: ast.Call,
    source_kind: SourceKind,
    required_columns: frozenset[str],
    base_directory: Path,
    databases: Mapping[str, str],
) -> Request:
    """Build the request for `call`, with `required_columns`, `base_directory` and `databases`, omitting `where`.

    Raises `SpecError` for an argument that is not a literal, or a keyword that is not an option of `source_kind`.
    """

    def get_literal_value(node: ast.ExpressionNode) -> str | float:
        if isinstance(node, ast.Text | ast.Number):
            return node.value
        raise SpecError(f"`{call.name}` needs a text in double quotes here", node.span, f'Write "{node.span.text}".')

    option_names = ("where", *source_kind.options)
    options = {}
    for keyword in call.keywords:
        if keyword.name not in option_names:
            fix = suggest_closest_name(keyword.name, option_names, "options")
            raise SpecError(f"`{call.name}` has no option `{keyword.name}`", keyword.span, fix)
        if keyword.name != "where":
            options[keyword.name] = get_literal_value(keyword.value)
    arguments = [get_literal_value(argument) for argument in call.arguments]
    return Request(arguments, options, required_columns, base_directory, databases, call.span)


def iterate_name_nodes(root: object) -> Iterator[ast.Name]:
    """Yield every `Name` node in `root`, which is an AST node, a `ModelSections` or a tuple of them, depth first."""
    pending_nodes = [root]
    while pending_nodes:
        node = pending_nodes.pop()
        if isinstance(node, ast.Name):
            yield node
        elif isinstance(node, tuple):
            pending_nodes.extend(item for item in reversed(node) if not isinstance(item, (ast.Number, ast.Text)))
        elif isinstance(node, ast.SyntaxNode | ast.ModelSections):
            attributes = reversed(fields(node))
            pending_nodes.extend(getattr(node, attribute.name) for attribute in attributes if attribute.name != "span")


def get_declared_names(sections: ast.ModelSections) -> set[str]:
    """Return the names that `sections` declare under `define` and `prior`."""
    return {binding.name for binding in sections.definitions} | {prior.name for prior in sections.priors}


def _find_undeclared_names(spec: ast.Spec) -> frozenset[str]:
    """Return the names that the models, data calls and `by` of `spec` use but do not declare: the required columns.

    `a.b` is one column name unless `a` is declared.
    """
    all_sections = [spec.sections, *(model.sections for model in spec.candidate_models)]
    calls = [binding.value for binding in spec.data if isinstance(binding.value, ast.Call)]
    declared_names = {name for sections in all_sections for name in get_declared_names(sections)}
    declared_names.update(binding.name for binding in spec.data)
    used_names = frozenset(
        f"{node.owner}.{node.name}" if node.owner and node.owner not in declared_names else node.name
        for node in iterate_name_nodes((*all_sections, *calls, *spec.by))
    )
    return used_names - declared_names
