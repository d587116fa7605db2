"""Build SQL queries with named intermediate values, as a chain of common table expressions.

SQL has no `let`. A value that is used twice, or is nested deeply, becomes a column of one subquery (a *layer*) and an
alias in the next, so that the size of a query is linear in the number of distinct subexpressions.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from bayesspec.data import cell_parsing
from bayesspec.data.sql.dialects import Dialect
from bayesspec.errors import SpecError

MAX_SUBQUERY_DEPTH = 150
"""Layers in one query. Deeper chains approach the recursion limits of the engines."""
_MAX_INLINE_DEPTH = 10  # Nesting of parentheses and CASE in one expression, kept low for the engines' parser stacks.
_MAX_PUSHDOWN_LAYERS = 3  # A filter that is pushed down through more layers may grow exponentially.
_PLACEHOLDER_PATTERN = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class SqlFragment:
    """An SQL expression that needs no further parentheses."""

    sql: str
    referenced_aliases: frozenset[str] = frozenset()
    depth: int = 0
    """The nesting depth, which is 0 for an alias or a literal."""


class SqlQueryBuilder:
    """Collects the aliased per-row values of one query in `dialect`."""

    def __init__(self, dialect: Dialect) -> None:
        """Start a query in `dialect` with no inputs and no subqueries."""
        self.dialect = dialect
        self._alias_by_input_sql: dict[str, str] = {}
        self._alias_by_fragment: dict[SqlFragment, SqlFragment] = {}
        self._layer_by_alias: dict[str, int] = {}
        self._default_placeholders = {
            "inf": SqlFragment(dialect.infinity),
            "spaces": self.quote_string(cell_parsing.WHITESPACE_CHARACTERS),
            "double": SqlFragment(dialect.double),
            "text": SqlFragment(dialect.text),
        }

    def quote_string(self, value: str) -> SqlFragment:
        """Return `value` as a string literal of the dialect."""
        return SqlFragment(self.dialect.quote(value))

    def register_input(self, sql: str) -> SqlFragment:
        """Return an alias in layer 0 for `sql`, an expression on the columns of the FROM clause."""
        alias = self._alias_by_input_sql.setdefault(sql, f"c{len(self._alias_by_input_sql)}")
        self._layer_by_alias[alias] = 0
        return SqlFragment(alias, frozenset((alias,)))

    def assign_alias(self, fragment: SqlFragment) -> SqlFragment:
        """Return an alias for `fragment`, so that it is computed once. An alias or a literal is returned unchanged."""
        if fragment.depth and fragment not in self._alias_by_fragment:
            alias = f"v{len(self._alias_by_fragment)}"
            self._layer_by_alias[alias] = self.get_layer_index(fragment) + 1
            self._alias_by_fragment[fragment] = SqlFragment(alias, frozenset((alias,)))
            if self._layer_by_alias[alias] > MAX_SUBQUERY_DEPTH:
                raise SpecError(
                    "an expression on the data is nested too deeply to be computed in SQL: "
                    f"the limit is {MAX_SUBQUERY_DEPTH} steps"
                )
        return self._alias_by_fragment.get(fragment, fragment)

    def get_layer_index(self, fragment: SqlFragment) -> int:
        """Return the index of the first layer that defines every alias that `fragment` references."""
        return max(map(self._layer_by_alias.__getitem__, fragment.referenced_aliases), default=0)

    def fill_template(self, template: str, *operands: SqlFragment, **named_operands: SqlFragment) -> SqlFragment:
        """Substitute `operands` for `{0}`, `{1}`, ... and `named_operands` for `{name}` in `template`.

        `Operation` documents the template syntax. An operand gets an alias if it is used twice or nested too deeply.
        """
        steps, use_counts = _parse_template(template)
        positional_operands = {str(i): operand for i, operand in enumerate(operands)}
        fragments = self._default_placeholders | named_operands | positional_operands
        for target, body, body_depth in steps:
            arguments = {}
            for name in _PLACEHOLDER_PATTERN.findall(body):
                fragment = fragments[name]
                needs_alias = use_counts[name] > 1 or fragment.depth + body_depth > _MAX_INLINE_DEPTH
                arguments[name] = self.assign_alias(fragment) if needs_alias else fragment
            fragments[target] = _substitute_placeholders(body, body_depth, arguments)
        return fragments[""]

    def build_select(
        self, from_sql: str, outputs: Sequence[SqlFragment], where: SqlFragment | None, suffix: str = ""
    ) -> str:
        """Build the query that selects `outputs` as `o0`, `o1`, ... from the rows of `from_sql` that satisfy `where`.

        `suffix`, such as a GROUP BY or LIMIT clause, is appended.
        """
        if where and self.get_layer_index(where) > _MAX_PUSHDOWN_LAYERS:
            where = self.assign_alias(self.fill_template(self.dialect.opaque, where))
        aliases = frozenset().union(*(fragment.referenced_aliases for fragment in (*outputs, where) if fragment))
        layers = self._build_layers(from_sql, aliases)
        select_list = ", ".join(f"{output.sql} AS o{i}" for i, output in enumerate(outputs))
        where_clause = f" WHERE {where.sql}" if where else ""
        return f"WITH {', '.join(layers)} SELECT {select_list} FROM bayesspec_{len(layers) - 1}{where_clause}{suffix}"

    def _build_layers(self, from_sql: str, aliases: frozenset[str]) -> list[str]:
        """Build the common table expressions `bayesspec_0`, ..., which read `from_sql` and finally select `aliases`."""
        definitions = {alias.sql: fragment for fragment, alias in self._alias_by_fragment.items()}
        definitions |= {alias: SqlFragment(sql) for sql, alias in self._alias_by_input_sql.items()}
        last_layer_index = self.get_layer_index(SqlFragment("", aliases))
        layers = []
        # Going backward, each layer selects only the aliases that later layers use.
        for layer_index in range(last_layer_index, -1, -1):
            defined_here = {alias for alias in aliases if self._layer_by_alias[alias] == layer_index}
            columns = [
                f"{definitions[alias].sql} AS {alias}" if alias in defined_here else alias for alias in sorted(aliases)
            ]
            select_list = ", ".join(columns) or "1 AS c"
            table = f"bayesspec_{layer_index - 1}" if layer_index else from_sql
            layers.append(
                f"bayesspec_{layer_index} AS (SELECT {select_list} FROM {table}{self.dialect.optimization_fence})"
            )
            aliases = (aliases - defined_here).union(*(definitions[alias].referenced_aliases for alias in defined_here))
        return layers[::-1]


def _substitute_placeholders(body: str, body_depth: int, arguments: Mapping[str, SqlFragment]) -> SqlFragment:
    """Replace the placeholders in the template `body`, of nesting depth `body_depth`, by `arguments`."""
    if placeholder := _PLACEHOLDER_PATTERN.fullmatch(body):
        return arguments[placeholder[1]]
    sql = _PLACEHOLDER_PATTERN.sub(lambda match: arguments[match[1]].sql, body)
    aliases = frozenset().union(*(argument.referenced_aliases for argument in arguments.values()))
    argument_depth = max((argument.depth for argument in arguments.values()), default=0)
    return SqlFragment(f"({sql})", aliases, argument_depth + body_depth)


@cache
def _parse_template(template: str) -> tuple[list[tuple[str, str, int]], Counter[str]]:
    """Split `template` into (target name, body, nesting depth) steps, and count the uses of each placeholder.

    Steps have the form `name := body` and are separated by semicolons. The last has an empty name.
    """
    steps = []
    for step in template.split(";"):
        target, _, body = map(str.strip, step.rpartition(":="))
        tokens = re.findall(r"[()]|CASE|END", body)
        depths = accumulate(1 if token in ("(", "CASE") else -1 for token in tokens)
        steps.append((target, body, 1 + max(depths, default=0)))
    return steps, Counter(_PLACEHOLDER_PATTERN.findall(template))
