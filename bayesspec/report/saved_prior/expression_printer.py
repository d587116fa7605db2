"""Expressions and distributions as text in spec syntax, with every number at full precision."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bayesspec.distributions import Distribution, Mixture, Truncated
from bayesspec.errors import NoAnswer
from bayesspec.expressions import Term, get_constant_value, iterate_subexpressions, substitute_subexpressions
from bayesspec.expressions.dates import format_date_number
from bayesspec.language import format_identifier, format_string_literal
from bayesspec.language.limits import MAX_SPEC_BYTES
from bayesspec.model.data_bindings import DataBindings
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.graph import VariableRef, find_variable_refs
from bayesspec.model.tensors import ExpressionTensor, ExpressionVector, flatten_elements, get_tensor_shape
from bayesspec.report.saved_prior.builder import COMBINE_BATCHES_FIX, SavedPriorBuilder

_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(9)
_INFIX_OPERATORS = {
    "or": (" or ", _OR),
    "and": (" and ", _AND),
    "lt": (" < ", _COMPARISON),
    "le": (" <= ", _COMPARISON),
    "eq": (" == ", _COMPARISON),
    "ne": (" != ", _COMPARISON),
    "add": (" + ", _SUM),
    "mul": (" * ", _PRODUCT),
    "div": (" / ", _PRODUCT),
    "pow": ("^", _POWER),
}
_ITEMS_PER_LINE = 5  # About 100 characters of full-precision numbers.
# A longer list is not read by people, and on one line it is parsed several times as fast.
_MAX_WRAPPED_ITEMS = 1000
_INFINITE_BOUND_TEXTS = ("inf", "-inf")

type TextWithPrecedence = tuple[str, int]
"""The text of an expression, and the precedence of its outermost operator."""


def make_size_limit_error() -> NoAnswer:
    """Return the error for a saved prior that would exceed `MAX_SPEC_BYTES`."""
    cause = f"the saved prior would be larger than {MAX_SPEC_BYTES // 10**6} MB, which is more than a spec may be"
    return NoAnswer(cause, fix=COMBINE_BATCHES_FIX)


def format_exact_number(value: float) -> str:
    """Return the shortest text in spec syntax that reads back as the float `value`."""
    return "(0 / 0)" if math.isnan(value) else repr(value).removesuffix(".0")


def _format_list(items: Sequence[str]) -> str:
    """Return `items` as a list literal, with a few on each line unless the list is very long."""
    if len(items) > _MAX_WRAPPED_ITEMS:
        return f"[{', '.join(items)}]"
    lines = [", ".join(items[start : start + _ITEMS_PER_LINE]) for start in range(0, len(items), _ITEMS_PER_LINE)]
    return "[" + ",\n ".join(lines) + "]"


def _parenthesize_if_needed(operand: TextWithPrecedence, min_precedence: int) -> str:
    """Return the text of `operand`, in parentheses if its precedence is below `min_precedence`."""
    text, precedence = operand
    return text if precedence >= min_precedence else f"({text})"


def _format_arguments(distribution_class: type[Distribution], value_texts: Mapping[str, str]) -> Iterator[str]:
    """Yield the arguments of a call of `distribution_class`, from `value_texts` by name, omitting default values.

    Keywords are used from the first parameter that requires one, has alternative spellings, or has a default.
    """
    needs_keyword = False
    for parameter in distribution_class.parameters:
        spellings = [parameter.name, *(spelling.name for spelling in parameter.spellings)]
        name = next(name for name in spellings if name in value_texts)
        needs_keyword = needs_keyword or parameter.named or len(spellings) > 1 or parameter.default is not None
        if parameter.default is None or value_texts[name] != format_exact_number(float(parameter.default)):
            yield f"{name}={value_texts[name]}" if needs_keyword else value_texts[name]


def _format_operation(expression: Term, texts: dict[Term, TextWithPrecedence]) -> TextWithPrecedence:
    """Format `expression`, an operator or a function call, given the `texts` of its operands."""
    operands = [texts[arg] for arg in expression.args]
    if expression.op in ("day", "date"):
        return operands[0]
    if any(arg.op == "day" for arg in expression.args):
        # A constant beside a date column is a day number, and is written as a date again.
        operands = [
            texts[arg] if arg.leaves else (format_string_literal(format_date_number(arg.value)), _ATOM)
            for arg in expression.args
        ]
    if expression.op == "not":
        return f"not {_parenthesize_if_needed(operands[0], _NOT)}", _NOT
    if expression.op not in _INFIX_OPERATORS:
        return f"{expression.op}({', '.join(text for text, _ in operands)})", _ATOM
    return _format_infix_operation(expression.op, operands)


def _format_infix_operation(op: str, operands: Sequence[TextWithPrecedence]) -> TextWithPrecedence:
    """Join `operands` with the infix operator for `op`. Adding a negative operand is written as a subtraction."""
    if len(operands) == 1:
        # `and` of one operand turns a number into 0 or 1.
        return f"{_parenthesize_if_needed(operands[0], _SUM)} != 0", _COMPARISON
    symbol, precedence = _INFIX_OPERATORS[op]
    first_text, *other_texts = [_parenthesize_if_needed(operand, precedence + 1) for operand in operands]
    continuations = (f" - {text[1:]}" if op == "add" and text[0] == "-" else symbol + text for text in other_texts)
    return first_text + "".join(continuations), precedence


class ExpressionPrinter:
    """Formats the expressions of the saved prior in `builder`, whose columns are those of `data_bindings`.

    Each distinct `lookup` gets a name in `definitions`, which keeps a prior on one line and shares repeated tables.
    """

    def __init__(self, data_bindings: DataBindings, builder: SavedPriorBuilder) -> None:
        """Prepare to print the variables of `builder`, with the column names of `data_bindings`."""
        self._data_bindings = data_bindings
        self._builder = builder
        self._distribution_names = {cls: name for name, cls in builder.distribution_classes.items()}
        self._variable_shapes = {variable.name: variable.shape for variable in builder.variables}
        self._definition_names: dict[Term | tuple[str, ...], str] = {}
        self.definitions: dict[str, str] = {}
        """The `define` entries that the texts formatted so far refer to, by name."""

    def format_distribution_spec(self, spec: DistributionSpec, name_prefix: str) -> str:
        """Return `spec` as a call in spec syntax. The names of its lookup tables start with `name_prefix`."""
        components = [self.format_distribution_spec(component, name_prefix) for component in spec.components]
        value_texts = {
            name: self.format_tensor(value, f"{name_prefix}_{name}") for name, value in spec.parameter_values.items()
        }
        if spec.distribution_class is Mixture:
            return f"Mixture([{', '.join(components)}], weights={value_texts['weights']})"
        if spec.distribution_class is Truncated:
            distribution_name = "Truncated"
            bounds = [f"{side}={text}" for side, text in value_texts.items() if text not in _INFINITE_BOUND_TEXTS]
            arguments = components + bounds
        else:
            distribution_name = self._distribution_names[spec.distribution_class]
            arguments = list(_format_arguments(spec.distribution_class, value_texts))
        if spec.labels:
            arguments.append(f"labels=[{', '.join(map(format_string_literal, spec.labels))}]")
        return f"{distribution_name}({', '.join(arguments)})"

    def format_tensor(self, tensor: ExpressionTensor, name_prefix: str = "table") -> str:
        """Return `tensor` in spec syntax, and add its lookup tables to `definitions` under names with `name_prefix`.

        Raises `NoAnswer` if the text of an expression is too large for a spec.
        """
        if isinstance(tensor, ExpressionVector):
            if collapsed := self._collapse_elementwise(tensor):
                return self.format_tensor(collapsed, name_prefix)
            separator = ",\n" if isinstance(tensor.items[0], ExpressionVector) else ", "
            return f"[{separator.join(self.format_tensor(item, name_prefix) for item in tensor)}]"
        texts: dict[Term, TextWithPrecedence] = {}
        for node in iterate_subexpressions([tensor], lambda expression: expression.op == "fixed"):
            if node.op == "call":
                argument_texts = [texts[arg][0] for arg in node.args[1:]]
                texts[node] = self._format_lookup(node, argument_texts, name_prefix), _ATOM
            else:
                texts[node] = _format_operation(node, texts) if node.args else self._format_leaf(node)
            if len(texts[node][0]) > MAX_SPEC_BYTES:
                raise make_size_limit_error()
        return texts[tensor][0]

    def _collapse_elementwise(self, vector: ExpressionVector) -> Term | None:
        """Return `vector` as one expression of whole variables, such as `Sigma / 2`, or None if it is not one.

        Every element must be the same function of the corresponding element of variables with the vector's shape.
        """
        shape = get_tensor_shape(vector)
        collapsed_forms = set()
        for element, expression in zip(np.ndindex(shape), flatten_elements(vector), strict=True):
            substitutions = {
                ref.to_expression(): ref.to_expression(element=())
                for ref in find_variable_refs([expression])
                if ref.element == element and self._variable_shapes.get(ref.name) == shape
            }
            if not substitutions:
                return None
            collapsed_forms.add(substitute_subexpressions(expression, substitutions))
        return collapsed_forms.pop() if len(collapsed_forms) == 1 else None

    def _format_lookup(self, lookup: Term, argument_texts: Sequence[str], name_prefix: str) -> str:
        """Return the name of the definition for `lookup`, adding one named after `name_prefix` on first use.

        `argument_texts` are the formatted keys, followed by the default.
        """
        if lookup in self._definition_names:
            return self._definition_names[lookup]
        table = get_constant_value(lookup.args[0])
        *key_texts, default_text = argument_texts
        label_columns = zip(*table.values, strict=True)
        label_texts = [
            self._format_labels(key.value, labels) for key, labels in zip(lookup.args[1:], label_columns, strict=False)
        ]
        if len(key_texts) == 1:
            levels_text = f"{key_texts[0]}, {label_texts[0]}"
        else:
            levels_text = f"[{', '.join(key_texts)}], [{', '.join(label_texts)}]"
        values_text = _format_list([format_exact_number(float(value)) for value in table.values.values()])
        separator = "\n" if "\n" in values_text else " "
        self._add_definition(lookup, name_prefix, f"lookup({levels_text},{separator}{values_text}, {default_text})")
        return self._definition_names[lookup]

    def _format_labels(self, column_name: str, labels: tuple[str, ...]) -> str:
        """Return `labels` as a list literal or, if there are many, the name of a definition after `column_name`."""
        if labels not in self._definition_names:
            text = _format_list([*map(format_string_literal, labels)])
            if len(labels) <= _ITEMS_PER_LINE:
                return text
            self._add_definition(labels, f"{column_name}_levels", text)
        return self._definition_names[labels]

    def _add_definition(self, key: Term | tuple[str, ...], preferred_name: str, text: str) -> None:
        """Define `text` under an unused name based on `preferred_name`, and record that name for `key`."""
        name = self._builder.allocate_helper_name(preferred_name)
        self._definition_names[key] = format_identifier(name)
        self.definitions[name] = text

    def _format_leaf(self, leaf: Term) -> TextWithPrecedence:
        """Format `leaf`: a constant, a string, a grouping factor, a variable, a column reduction or a data column."""
        match leaf.op:
            case "const":
                return format_exact_number(leaf.value), _SIGN if leaf.value < 0 else _ATOM
            case "text":
                return format_string_literal(leaf.value), _ATOM
            case "dim":
                return format_identifier(leaf.value), _ATOM
            case "unknown":
                return self._format_variable_ref(leaf.value), _ATOM
            case "reduced":
                return f"{leaf.value.aggregate_function}({self.format_tensor(leaf.value.expression)})", _ATOM
        table = leaf.value[0]
        named_tables = self._data_bindings.named_tables
        qualifier = f"{format_identifier(table)}." if table in named_tables and len(named_tables) > 1 else ""
        return qualifier + format_identifier(self._data_bindings.get_dimension_name(leaf)), _ATOM

    def _format_variable_ref(self, ref: VariableRef) -> str:
        """Return `ref` in spec syntax, indexed by its keys and then by its element, counted from 1."""
        indices = [*map(self.format_tensor, ref.keys), *(str(index + 1) for index in ref.element)]
        return format_identifier(ref.name) + (f"[{', '.join(indices)}]" if indices else "")
