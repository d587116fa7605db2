"""Compile expressions to SQL fragments."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce

from bayesspec.data.sql.columns import ColumnCompiler, SqlRelation, replace_nan_with_null
from bayesspec.data.sql.dialects import Dialect
from bayesspec.data.sql.query_builder import SqlFragment, SqlQueryBuilder
from bayesspec.errors import SpecError
from bayesspec.expressions import Term, iterate_subexpressions, to_expression
from bayesspec.expressions.expression import BOOLEAN_OPERATIONS
from bayesspec.expressions.operations import OPERATIONS

INVALID_NUMBER_OP = "invalid_number"
"""A column leaf that only SQL sources use. It is true where the cell is neither missing nor a number."""

_VARIADIC_OPERATIONS = ("add", "and", "or")
_MAX_OPERAND_COUNT = 24  # Per SQL expression, since parsers recurse once for each operator.
_NAN_PRODUCING_OPERATIONS = ("add", "mul", "div", "pow")
_NAN_ACCEPTING_OPERATIONS = ("add", "mul", "finite")
_MINUS_ONE = to_expression(-1.0)


class SqlCompiler:
    """Compiles `expressions` on the columns of `relation` to `dialect`, with an alias for each shared subexpression.

    `input_sql` gives the SQL of any further leaves, such as the row number.
    """

    def __init__(
        self,
        dialect: Dialect,
        relation: SqlRelation,
        expressions: Sequence[Term],
        input_sql: Mapping[Term, str] | None = None,
    ) -> None:
        """Compile `expressions` over `relation` to fragments of `dialect`. `input_sql` has SQL for extra leaves."""
        self.builder = SqlQueryBuilder(dialect)
        self.column_compilers = {
            name: ColumnCompiler(self.builder, column) for name, column in relation.columns.items()
        }
        self._fragments = {leaf: self.builder.register_input(sql) for leaf, sql in (input_sql or {}).items()}
        nodes = list(iterate_subexpressions(expressions))
        use_counts = Counter([*expressions, *(operand for node in nodes for operand in node.args)])
        self._flattened_expressions = _find_flattenable_operands(nodes, use_counts)
        self._possibly_nan_expressions = _find_possibly_nan_expressions(nodes)
        for node in nodes:
            if node not in self._fragments and node not in self._flattened_expressions:
                fragment = self._compile_operation(node) if node.args else self._compile_leaf(node)
                self._fragments[node] = self.builder.assign_alias(fragment) if use_counts[node] > 1 else fragment

    def compile_value(self, expression: Term, allow_nan: bool = False) -> SqlFragment:
        """Return `expression` as an SQL number or label. A condition is 1 or 0, and NaN is NULL unless `allow_nan`."""
        fragment = self._fragments[expression]
        if _is_condition(expression):
            return self.builder.fill_template("CAST(CASE WHEN {0} THEN 1 ELSE 0 END AS {double})", fragment)
        if expression in self._possibly_nan_expressions and not allow_nan:
            return replace_nan_with_null(self.builder, fragment)
        return fragment

    def compile_condition(self, expression: Term) -> SqlFragment:
        """Return `expression` as an SQL Boolean. A number is true if it is nonzero."""
        if expression.op == "const":
            return SqlFragment("TRUE" if abs(expression.value) > 0 else "FALSE")
        if _is_condition(expression):
            return self._fragments[expression]
        return self.builder.fill_template("{0} <> 0", self.compile_value(expression))

    def get_column_compiler(self, leaf: Term) -> ColumnCompiler:
        """Return the compiler of the column that `leaf` reads."""
        return self.column_compilers[leaf.value[1]]

    def _compile_leaf(self, leaf: Term) -> SqlFragment:
        """Compile a constant or column `leaf`, or raise `SpecError` for any other kind."""
        if leaf.op == "const":
            return SqlFragment(self.builder.dialect.format_constant(leaf.value))
        if leaf.op == "text":
            return self.builder.quote_string(leaf.value)
        if leaf.op == "number":
            return self.get_column_compiler(leaf).compile_number()
        if leaf.op == "label":
            return self.get_column_compiler(leaf).compile_label()
        if leaf.op == INVALID_NUMBER_OP:
            return self.get_column_compiler(leaf).compile_is_invalid_number()
        raise SpecError("an expression on the data holds a constant that cannot be written in SQL")

    def _compile_operation(self, expression: Term) -> SqlFragment:
        """Compile the root operation of `expression`, whose operands have already been compiled."""
        op = expression.op
        operands = self._flatten_operands(expression)
        if op == "day":
            return self.get_column_compiler(operands[0]).compile_day()
        if op == "date":
            return self.get_column_compiler(operands[0]).compile_date()
        if op == "present" and operands[0].op == "label":
            return self.get_column_compiler(operands[0]).compile_has_label()
        template = self._get_sql_template(op)
        fragments = self._compile_operands(op, operands)
        if op in _VARIADIC_OPERATIONS:
            return self._join_operands(template, fragments)
        if op != "mul":
            return self.builder.fill_template(template, *fragments)
        if len(operands) == 2 and operands[0] is _MINUS_ONE:
            return self.builder.fill_template("-{0}", fragments[1])
        return reduce(lambda left, right: self.builder.fill_template(template, left, right), fragments)

    def _get_sql_template(self, op: str) -> str:
        """Return this dialect's template for the operation named `op`, or raise `SpecError` if it has none."""
        templates = OPERATIONS[op].sql_template
        if templates is None:
            raise SpecError(f"`{op}` cannot be computed in SQL")
        return templates if isinstance(templates, str) else templates.get(self.builder.dialect.name, templates[""])

    def _compile_operands(self, op: str, operands: Sequence[Term]) -> list[SqlFragment]:
        """Return each of `operands` as a condition or as a value, whichever the operation `op` requires."""
        if op in ("and", "or", "not"):
            return list(map(self.compile_condition, operands))
        if op == "where":
            condition, *branches = operands
            return [self.compile_condition(condition), *map(self.compile_value, branches)]
        return [self.compile_value(operand, allow_nan=op in _NAN_ACCEPTING_OPERATIONS) for operand in operands]

    def _flatten_operands(self, expression: Term) -> list[Term]:
        """List the operands of `expression`, expanding unshared nested uses of the same variadic operation."""
        operands = []
        stack = list(reversed(expression.args))
        while stack:
            operand = stack.pop()
            if operand in self._flattened_expressions:
                stack.extend(reversed(operand.args))
            else:
                operands.append(operand)
        return operands

    def _join_operands(self, template: str, operands: list[SqlFragment]) -> SqlFragment:
        """Join `operands` with the infix operator of `template`, in aliased chunks of at most `_MAX_OPERAND_COUNT`."""
        if len(operands) > _MAX_OPERAND_COUNT:
            chunks = (operands[i : i + _MAX_OPERAND_COUNT] for i in range(0, len(operands), _MAX_OPERAND_COUNT))
            aliases = [self.builder.assign_alias(self._join_operands(template, chunk)) for chunk in chunks]
            return self._join_operands(template, aliases)
        operator = template.format("", "")
        placeholders = (f"{{{i}}}" for i in range(len(operands)))
        return self.builder.fill_template(operator.join(placeholders), *operands)


def _find_flattenable_operands(nodes: Sequence[Term], use_counts: Mapping[Term, int]) -> set[Term]:
    """Return the operands of variadic `nodes` that have their parent's operation and a count of 1 in `use_counts`."""
    return {
        operand
        for node in nodes
        if node.op in _VARIADIC_OPERATIONS
        for operand in node.args
        if operand.op == node.op and use_counts[operand] == 1
    }


def _find_possibly_nan_expressions(nodes: Sequence[Term]) -> set[Term]:
    """Return the arithmetic `nodes`, given in topological order, whose SQL may evaluate to NaN instead of NULL."""
    possibly_nan: set[Term] = set()
    for node in nodes:
        if node.op in _NAN_PRODUCING_OPERATIONS and (_can_produce_nan(node) or possibly_nan.intersection(node.args)):
            possibly_nan.add(node)
    return possibly_nan


def _can_produce_nan(expression: Term) -> bool:
    """Return whether the arithmetic `expression` can be NaN when no operand is.

    A sum or product of one value and finite constants cannot.
    """
    unbounded_count = sum(operand.op != "const" or not math.isfinite(operand.value) for operand in expression.args)
    return unbounded_count > 1 or expression.op in ("div", "pow")


def _is_condition(expression: Term) -> bool:
    """Return whether `expression` compiles to an SQL Boolean instead of a number or a label."""
    return expression.op in BOOLEAN_OPERATIONS or expression.op == INVALID_NUMBER_OP
