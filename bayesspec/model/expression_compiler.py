"""Compile expression nodes of the AST into symbolic scalars, vectors and matrices."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from bayesspec.errors import Span, SpecError
from bayesspec.expressions import ONE, Term, apply_operation, rewrite_expression, to_expression
from bayesspec.expressions.dates import is_date
from bayesspec.expressions.pattern_matching import build_conditional, build_sum
from bayesspec.language import ast
from bayesspec.model import suggestions
from bayesspec.model.arguments import bind_arguments
from bayesspec.model.categorical import (
    build_category_code,
    build_text_equality,
    convert_to_day,
    decode_category,
    find_label_index,
    format_number_label,
    is_text,
    select_by_position,
)
from bayesspec.model.data_bindings import DataBindings, get_literal_text
from bayesspec.model.error_collector import UndeclaredNameError
from bayesspec.model.graph import COLUMN_OPS, find_variable_refs, make_dimension_leaf
from bayesspec.model.tensors import (
    ExpressionTensor,
    ExpressionVector,
    LookupTable,
    flatten_elements,
    get_tensor_shape,
    map_elements,
    validate_tensor_size,
)

ELEMENTWISE_FUNCTIONS = (
    "exp",
    "log",
    "log10",
    "log1p",
    "sqrt",
    "abs",
    "logit",
    "inv_logit",
    "normal_cdf",
    "sin",
    "cos",
    "floor",
)
# `>` and `>=` are compiled with their operands swapped.
_COMPARISON_OPERATIONS = {"<": "lt", "<=": "le", ">": "lt", ">=": "le", "==": "eq", "!=": "ne"}


class ExpressionCompiler(ABC):
    """Compiles operators, indexing and built-in functions. Subclasses resolve names and scope-specific calls."""

    tables: DataBindings

    @abstractmethod
    def get_category_labels(self, expression: Term) -> tuple[str, ...] | None:
        """Return the labels of `expression` if it is the 1-based code of a labeled category, and otherwise None."""

    @abstractmethod
    def resolve_name(self, name: ast.Name) -> ExpressionTensor:
        """Return the value that `name` refers to, or raise `SpecError`."""

    @abstractmethod
    def compile_scope_call(self, call: ast.Call) -> ExpressionTensor:
        """Compile a `call` of any function other than the elementwise ones, `where`, `dot` and `lookup`."""

    def count_pooled_keys(self, name: ast.Name) -> int:
        """Return how many index keys to ignore on `name`, which is unindexed here but indexed in another model."""
        return 0

    def compile_value(self, node: ast.ExpressionNode) -> ExpressionTensor:
        """Compile `node` to a value of any shape, whose elements may be numbers or strings."""
        match node:
            case ast.Number() | ast.Text():
                return to_expression(node.value)
            case ast.Name():
                return self.resolve_name(node)
            case ast.ListLiteral():
                return self._compile_list(node)
            case ast.Index():
                return self._compile_index(node)
            case ast.Call():
                return self._compile_call(node)
            case ast.UnaryOperation(operator=operator, operand=operand):
                return map_elements(Term.__neg__ if operator == "-" else Term.__invert__, self.compile_numeric(operand))
            case ast.OperatorSequence():
                return self.compile_operator_sequence(node)

    def _compile_list(self, node: ast.ListLiteral) -> ExpressionVector:
        """Compile the list `node`, which must be non-empty, within the size limits, and have items of one shape."""
        if not node.items:
            raise SpecError("a list needs entries", node.span)
        first_value = self.compile_value(node.items[0])
        validate_tensor_size((len(node.items), *get_tensor_shape(first_value)), node.span)
        values = (first_value, *map(self.compile_value, node.items[1:]))
        if len(set(map(get_tensor_shape, values))) > 1:
            raise SpecError("the entries of a list must all be of one length", node.span)
        return ExpressionVector(values)

    def compile_numeric(self, node: ast.ExpressionNode) -> ExpressionTensor:
        """Compile `node` to a numeric value of any shape, decoding category codes. Raise `SpecError` for a string."""
        value = self.compile_value(node)
        elements = flatten_elements(value)
        if any(map(is_text, elements)):
            fix = "A number takes no quotes. For an effect of each label in a column, index an unknown: b[column]."
            raise SpecError("this is a text, where a number is needed", node.span, fix)
        if any(map(self.get_category_labels, elements)):
            return map_elements(self._decode_category, value)
        return value

    def _decode_category(self, expression: Term) -> Term:
        """Return the label's value if `expression` is a category with numeric labels, and otherwise `expression`."""
        return decode_category(expression, self.get_category_labels(expression))

    def compile_scalar(self, node: ast.ExpressionNode) -> Term:
        """Compile `node` to one numeric expression. Raise `SpecError` for a list or a string."""
        value = self.compile_numeric(node)
        if isinstance(value, ExpressionVector):
            raise SpecError("this is a list, where one number is needed", node.span, "Pick an entry, as in x[1].")
        return value

    def evaluate_constant(self, node: ast.ExpressionNode) -> float:
        """Return the number that `node` evaluates to. Raise `SpecError` if it is not a constant, or is NaN."""
        expression = self.compile_scalar(node)
        if expression.op != "const":
            raise SpecError("this must be a constant, and it depends on data or unknowns", node.span)
        if math.isnan(expression.value):
            raise SpecError("this is not a number", node.span)
        return float(expression.value)

    def compile_array(self, node: ast.ExpressionNode, rank: int) -> ExpressionTensor:
        """Compile `node` to a non-empty vector if `rank` is 1, or a matrix if it is 2. Otherwise raise `SpecError`.

        An inline list under `data` is accepted too: its rows become the first axis.
        """
        value = self.compile_value(node)
        inline_items = self.tables.inline_items
        shape = get_tensor_shape(value)
        if len(shape) == rank - 1 and all(element in inline_items for element in flatten_elements(value)):
            row_count = len(inline_items[flatten_elements(value)[0]])
            validate_tensor_size((row_count, *shape), node.span)
            rows = [map_elements(partial(self._get_inline_item, row_index), value) for row_index in range(row_count)]
            value = ExpressionVector(tuple(rows))
            shape = get_tensor_shape(value)
        if len(shape) != rank or 0 in shape:
            example = "a list such as [1, 2]" if rank == 1 else "a matrix such as [[1, 0], [0, 1]]"
            raise SpecError(f"this must be {example}", node.span)
        return value

    def _get_inline_item(self, row_index: int, column: Term) -> Term:
        """Return the value at `row_index` of the inline `column`, as a numeric or string constant."""
        item = self.tables.inline_items[column][row_index]
        return to_expression(item.value if isinstance(item, ast.Number) else get_literal_text(item))

    def compile_label(self, node: ast.ExpressionNode) -> Term:
        """Compile `node`, which identifies a level, to a string constant or to the `dim` leaf of a column.

        A name that is defined from the columns of one table is added to that table as a computed column.
        """
        if isinstance(node, ast.Number):
            return to_expression(node.text)
        value = self._compile_with_label_hint(node)
        if isinstance(node, ast.Name) and isinstance(value, Term) and value.args:
            table_names = {leaf.value[0] if leaf.op in COLUMN_OPS else None for leaf in value.leaves}
            table = table_names.pop() if len(table_names) == 1 else None
            if table:
                self.tables.add_computed_labels(table, node.name, value, node.span)
                return make_dimension_leaf(node.name)
        return self.convert_to_label(value, node.span)

    def _compile_with_label_hint(self, node: ast.ExpressionNode) -> ExpressionTensor:
        """Compile `node` where a label is valid. If it is an undeclared name, the error suggests quoting it."""
        try:
            return self.compile_value(node)
        except UndeclaredNameError as error:
            if error.span is node.span and not suggestions.is_constant_alias(node.span.text):
                suggestion = error.fix.partition("?")[0] + "? " if error.fix and "Did you mean" in error.fix else ""
                error.fix = f'{suggestion}If it is a label, put it in double quotes: "{node.span.text}".'
            raise

    def convert_to_label(self, value: ExpressionTensor, span: Span) -> Term:
        """Convert a constant `value` to a string, and a column to its `dim` leaf. Else raise `SpecError` at `span`."""
        if isinstance(value, Term):
            if value.op in ("text", "dim"):
                return value
            if value.op == "const":
                return to_expression(format_number_label(value.value))
            if value.op in COLUMN_OPS:
                return make_dimension_leaf(self.tables.get_dimension_name(value))
        fix = "To compute a level, such as a band of a number, name it under `define`, from one table's own columns."
        raise SpecError("a level is named by a column of the data or by a label in double quotes", span, fix)

    def compile_label_list(self, node: ast.ExpressionNode) -> tuple[str, ...]:
        """Evaluate `node` to a list of constant labels, converting numbers to strings. Otherwise raise `SpecError`."""
        if isinstance(node, ast.ListLiteral):
            if texts := _extract_string_literals(node):
                return texts
            labels = [self.compile_label(item) for item in node.items]
        else:
            elements = flatten_elements(self.compile_array(node, 1))
            labels = [self.convert_to_label(element, node.span) for element in elements]
        if any(label.op != "text" for label in labels):
            raise SpecError('labels are texts, as in ["bus", "car"]', node.span)
        return tuple(label.value for label in labels)

    def compile_operator_sequence(self, sequence: ast.OperatorSequence) -> ExpressionTensor:
        """Compile `sequence` elementwise. A chained comparison such as `a < b < c` means `a < b and b < c`."""
        operators = sequence.operators
        span = sequence.span
        if operators[0] not in _COMPARISON_OPERATIONS:
            numeric_operands = map(self.compile_numeric, sequence.operands)
            return map_elements(partial(_apply_operators, operators), *numeric_operands, span=span)
        compile_right = self._compile_with_label_hint if operators[0] in ("==", "!=") else self.compile_value
        operands = [self.compile_value(sequence.operands[0]), *map(compile_right, sequence.operands[1:])]
        comparisons = [
            map_elements(partial(self._compile_comparison, operator, span), left, right, span=span)
            for operator, left, right in zip(operators, operands, operands[1:], strict=False)
        ]
        return map_elements(partial(apply_operation, "and"), *comparisons, span=span)

    def _compile_comparison(self, operator: str, span: Span, left: Term, right: Term) -> Term:
        """Compare the scalars `left` and `right` by `operator`, as labels, dates or numbers. Errors cite `span`."""
        is_equality = operator in ("==", "!=")
        if is_text(left) or is_text(right):
            if is_equality:
                text, other = (left, right) if is_text(left) else (right, left)
                return self._compile_text_equality(operator, span, text, other)
            left = convert_to_day(left, span)
            right = convert_to_day(right, span)
            self.tables.date_columns += left.leaves | right.leaves
        elif is_equality and left.op == right.op == "number" and self.tables.is_text_column(left):
            left = Term("label", value=left.value)
            right = Term("label", value=right.value)
        else:
            left = self._decode_category(left)
            right = self._decode_category(right)
        if operator[0] == ">":
            left, right = right, left
        return apply_operation(_COMPARISON_OPERATIONS[operator], left, right)

    def _compile_text_equality(self, operator: str, span: Span, text: Term, other: Term) -> Term:
        """Compare the string expression `text` with `other` by `operator`, `==` or `!=`. Errors cite `span`."""
        for operand, opposite in ((text, other), (other, text)):
            if operand.op == "where" and is_text(operand):
                condition, *branches = operand.args
                comparisons = (self._compile_comparison(operator, span, branch, opposite) for branch in branches)
                return build_conditional(condition, *comparisons)
        if text.op == "text" and (labels := self.get_category_labels(other)):
            text = to_expression(find_label_index(text.value, labels, span) + 1)
        elif other.op == "number":
            other = Term("label", value=other.value)
        else:
            other = self.convert_to_label(other, span)
        if text.op == "text" and (not text.value.isascii() or is_date(text.value)):
            equality = build_text_equality(other, text.value)
            return equality if operator == "==" else ~equality
        return apply_operation(_COMPARISON_OPERATIONS[operator], other, text)

    def _compile_index(self, index: ast.Index) -> ExpressionTensor:
        """Compile `index`. Its first keys select levels of an indexed variable, and the others select elements."""
        value = self.compile_value(index.base)
        base_text = index.base.span.text
        keys = index.keys
        dimensions = _find_unbound_dimensions(value) if isinstance(index.base, ast.Name) else ()
        if dimensions:
            if len(keys) < len(dimensions):
                dimension_names = ", ".join(dimension.value for dimension in dimensions)
                raise SpecError(f"`{base_text}` is indexed by {dimension_names}: give each", index.span)
            key_by_dimension = dict(zip(dimensions, map(self.compile_label, keys), strict=False))
            value = map_elements(partial(substitute_level_keys, key_by_dimension), value)
            keys = keys[len(dimensions) :]
        elif isinstance(index.base, ast.Name) and (pooled_key_count := self.count_pooled_keys(index.base)):
            for key in keys[:pooled_key_count]:
                self.compile_label(key)  # Validates the key, which does not affect the value.
            keys = keys[pooled_key_count:]
        elif isinstance(value, Term) and value in self.tables.inline_items:
            value = self.compile_array(index.base, 1)
        for key in keys:
            if isinstance(value, Term):
                column = key.span.text if isinstance(key, ast.Name) else "column"
                fix = f"For one unknown for each level, declare it under `prior` as {base_text}[{column}]."
                raise SpecError(f"`{base_text}` is one number, and has no entries", key.span, fix)
            value = self._select_element(value, key)
        return value

    def _select_element(self, vector: ExpressionVector, key: ast.ExpressionNode) -> ExpressionTensor:
        """Return the item of `vector` that `key` selects: a label, a 1-based position, or an expression for either."""
        position = self._compile_with_label_hint(key)
        if isinstance(position, ExpressionVector):
            raise SpecError("an index is one number or label", key.span)
        if position.op == "text":
            return vector.items[find_label_index(position.value, vector.element_labels, key.span)]
        if position.op == "const":
            if position.value not in range(1, len(vector) + 1):
                fix = "Entries are counted from 1." if position.value <= 0 else None
                raise SpecError(f"this list has the entries 1 to {len(vector)}, not {position.value:g}", key.span, fix)
            return vector.items[int(position.value) - 1]
        if vector.labels and position.op == "number":
            position = build_category_code(position, vector.labels)
        return map_elements(partial(select_by_position, position), *vector.items)

    def _compile_call(self, call: ast.Call) -> ExpressionTensor:
        """Compile a `call` of a built-in function, and delegate any other to `compile_scope_call`."""
        if call.name in ELEMENTWISE_FUNCTIONS:
            operand = self.compile_numeric(bind_arguments(call, ["x"])["x"])
            return map_elements(partial(apply_operation, call.name), operand)
        if call.name == "where":
            return self._compile_where(call)
        if call.name == "dot":
            first, second = (self.compile_array(argument, 1) for argument in bind_arguments(call, ["a", "b"]).values())
            products = map_elements(Term.__mul__, first, second, span=call.span)
            return build_sum(flatten_elements(products))
        if call.name == "lookup":
            return self._compile_lookup(call)
        return self.compile_scope_call(call)

    def _compile_where(self, call: ast.Call) -> ExpressionTensor:
        """Compile a `call` of `where(condition, then, otherwise)`, whose branches are both numbers or both strings."""
        arguments = bind_arguments(call, ["condition", "then", "otherwise"])
        condition = self.compile_numeric(arguments["condition"])
        branches = [self.compile_value(arguments[name]) for name in ("then", "otherwise")]
        if len({is_text(element) for branch in branches for element in flatten_elements(branch)}) > 1:
            raise SpecError("`where` chooses between two numbers or between two texts", call.span)
        return map_elements(build_conditional, condition, *branches, span=call.span)

    def _compile_lookup(self, call: ast.Call) -> Term:
        """Compile a `call` of `lookup(columns, labels, values, default)`, which maps each row's labels to a number."""
        arguments = bind_arguments(call, ["columns", "labels", "values", "default"])
        columns = arguments["columns"]
        labels = arguments["labels"]
        column_nodes: Sequence[ast.ExpressionNode] = [columns]
        label_nodes: Sequence[ast.ExpressionNode] = [labels]
        if isinstance(columns, ast.ListLiteral):
            column_nodes = columns.items
            if isinstance(labels, ast.ListLiteral):
                label_nodes = labels.items
        keys = [self.compile_label(node) for node in column_nodes]
        label_lists = [self.compile_label_list(node) for node in label_nodes]
        values = _extract_number_literals(arguments["values"]) or self._evaluate_constant_list(arguments["values"])
        if len(label_lists) != len(keys) or any(len(label_list) != len(values) for label_list in label_lists):
            raise SpecError("`lookup` needs a list of labels for each column, as long as its values", call.span)
        for label_list in label_lists:
            self.tables.label_variants.register_labels(label_list, call.span)
        label_rows = zip(*label_lists, strict=True)
        table = LookupTable(dict(zip(label_rows, values, strict=True)), self.tables.label_variants)
        return apply_operation("call", table, *keys, self.compile_scalar(arguments["default"]))

    def _evaluate_constant_list(self, node: ast.ExpressionNode) -> list[float]:
        """Evaluate `node`, the `values` of a `lookup`, to a list of constants, or raise `SpecError`."""
        elements = flatten_elements(self.compile_array(node, 1))
        if any(element.op != "const" for element in elements):
            raise SpecError("the values of a `lookup` are constants", node.span)
        return [element.value for element in elements]

    def make_undefined_function_error(self, call: ast.Call, scope_functions: Iterable[str] = ()) -> SpecError:
        """Build the error for a `call` of an undefined function, suggesting a built-in or one of `scope_functions`."""
        function_names = [*ELEMENTWISE_FUNCTIONS, "where", "dot", "lookup", *scope_functions]
        fix = suggestions.suggest_function(call.name, function_names)
        return SpecError(f"there is no function `{call.name}`", call.span, fix)


def _extract_string_literals(node: ast.ListLiteral) -> tuple[str, ...]:
    """Return the items of `node` if all are string literals, and otherwise an empty tuple.

    This is a fast path: building an expression for each label of a saved prior would be slow.
    """
    texts = tuple(item.value for item in node.items if isinstance(item, ast.Text))
    return texts if len(texts) == len(node.items) else ()


def _extract_number_literals(node: ast.ExpressionNode) -> list[float]:
    """Return the items of `node` if it is a list of possibly negated number literals, and otherwise an empty list.

    This is a fast path: building an expression for each value of a saved prior would be slow.
    """
    if not isinstance(node, ast.ListLiteral):
        return []
    values = []
    for item in node.items:
        if isinstance(item, ast.Number):
            values.append(item.value)
        elif isinstance(item, ast.UnaryOperation) and item.operator == "-" and isinstance(item.operand, ast.Number):
            values.append(-item.operand.value)
        else:
            return []
    return values


def substitute_level_keys(key_by_dimension: Mapping[Term, Term], expression: Term) -> Term:
    """Replace the `dim` leaves of `expression` according to `key_by_dimension`, in the keys of variables too."""

    def substitute_keys(subexpression: Term) -> Term:
        if subexpression.op != "unknown":
            return key_by_dimension.get(subexpression, subexpression)
        reference = subexpression.value
        return reference.to_expression(keys=tuple(key_by_dimension.get(key, key) for key in reference.keys))

    return rewrite_expression(expression, substitute_keys)


def _find_unbound_dimensions(value: ExpressionTensor) -> tuple[Term, ...]:
    """Return the distinct `dim` leaves among the keys of the latent variables in `value`, in order of appearance."""
    references = find_variable_refs(flatten_elements(value))
    return tuple(dict.fromkeys(key for reference in references for key in reference.keys if key.op == "dim"))


def _apply_operators(operators: tuple[str, ...], *operands: Term) -> Term:
    """Join the scalar `operands` by `operators`, which are arithmetic or logical and have one precedence."""
    prefixed_operands = list(zip(("", *operators), operands, strict=True))
    if operators[0] in ("+", "-"):
        return build_sum([-operand if operator == "-" else operand for operator, operand in prefixed_operands])
    if operators[0] in ("*", "/"):
        numerators = [operand for operator, operand in prefixed_operands if operator != "/"]
        denominators = [operand for operator, operand in prefixed_operands if operator == "/"]
        return apply_operation("mul", *numerators) / apply_operation("mul", ONE, *denominators)
    return apply_operation("pow" if operators[0] == "^" else operators[0], *operands)
