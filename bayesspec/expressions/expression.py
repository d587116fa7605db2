"""Scalar expressions with every name resolved. They are interned, so comparison and hashing are O(1)."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from bayesspec.expressions.operations import OPERATIONS


class Term:
    """An immutable, interned expression node: the operation `op` on `args`, or a leaf of type `op` named by `value`.

    Data sources see the leaves `const` (a float), `text` (a str), and the columns `number` and `label`, whose value is
    a `(table, column)` pair. A `fixed` leaf is a constant that holds an array or a function, and later stages add other
    leaf types. A condition is the number 0 or 1. Arithmetic, `<`, `&`, `|` and `~` build expressions; `==` is identity,
    so use `apply_operation("eq", a, b)`.
    """

    __slots__ = ("__weakref__", "args", "leaves", "op", "value")
    __array_ufunc__ = None
    _interned: ClassVar[WeakValueDictionary[tuple[object, ...], Term]] = WeakValueDictionary()
    _intern_lock: ClassVar[threading.RLock] = threading.RLock()
    op: str
    args: tuple[Term, ...]
    value: Any
    leaves: frozenset[Term]
    """The leaves of this expression, other than constants."""

    def __new__(cls, op: str, args: tuple[Term, ...] = (), value: Any = None) -> Term:
        """Return the one expression with this `op`, `args` and `value`, creating and interning it if needed."""
        key = (op, args, value)
        expression = cls._interned.get(key)
        if expression is None:
            is_leaf = not args and op not in ("const", "text", "fixed")
            expression = object.__new__(_LeafExpression if is_leaf else Term)
            expression.op = op
            expression.args = args
            expression.value = value
            if not is_leaf:
                expression.leaves = frozenset().union(*(arg.leaves for arg in args))
            # Only a complete node is published. Two threads that built equal nodes both use the first.
            with cls._intern_lock:
                expression = cls._interned.setdefault(key, expression)
        return expression

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args)) if self.args else repr(self.value)})"

    def __add__(self, other: Operand) -> Term:
        return apply_operation("add", self, other)

    def __radd__(self, other: Operand) -> Term:
        return apply_operation("add", other, self)

    def __sub__(self, other: Operand) -> Term:
        return apply_operation("add", self, -to_expression(other))

    def __rsub__(self, other: Operand) -> Term:
        return apply_operation("add", other, -self)

    def __neg__(self) -> Term:
        return apply_operation("mul", -1.0, self)

    def __mul__(self, other: Operand) -> Term:
        return apply_operation("mul", self, other)

    def __rmul__(self, other: Operand) -> Term:
        return apply_operation("mul", other, self)

    def __truediv__(self, other: Operand) -> Term:
        return apply_operation("div", self, other)

    def __rtruediv__(self, other: Operand) -> Term:
        return apply_operation("div", other, self)

    def __pow__(self, other: Operand) -> Term:
        return apply_operation("pow", self, other)

    def __rpow__(self, other: Operand) -> Term:
        return apply_operation("pow", other, self)

    def __abs__(self) -> Term:
        return apply_operation("abs", self)

    def __lt__(self, other: Term | float) -> Term:
        return apply_operation("lt", self, other)

    def __le__(self, other: Term | float) -> Term:
        return apply_operation("le", self, other)

    def __gt__(self, other: Term | float) -> Term:
        return apply_operation("lt", other, self)

    def __ge__(self, other: Term | float) -> Term:
        return apply_operation("le", other, self)

    def __and__(self, other: Operand) -> Term:
        return apply_operation("and", self, other)

    def __or__(self, other: Operand) -> Term:
        return apply_operation("or", self, other)

    def __invert__(self) -> Term:
        return apply_operation("not", self)


class _LeafExpression(Term):
    """A non-constant leaf. Storing `leaves` would be a reference cycle, which delays freeing its arrays."""

    __slots__ = ()

    @property
    def leaves(self) -> frozenset[Term]:  # type: ignore[override]
        """The set that contains only this leaf."""
        return frozenset((self,))


Operand = Term | float | str | np.ndarray


class _IdentityHashedValue:
    """Makes any value hashable by identity."""

    def __init__(self, content: Any) -> None:
        """Wrap `content`, so that it is hashed and compared by identity."""
        self.content = content


def to_expression(value: Operand | Callable[..., Any]) -> Term:
    """Return `value` as an expression: `text` for a string, `fixed` for an array or function, `const` for a number."""
    if isinstance(value, Term):
        return value
    if isinstance(value, str):
        return Term("text", value=value)
    if not isinstance(value, float | int) and (callable(value) or np.ndim(value)):
        return Term("fixed", value=_IdentityHashedValue(value))
    return Term("const", value=float(value) + 0.0)


def get_constant_value(expression: Term) -> Any:
    """Return the number, string, array or function that the constant `expression` holds."""
    if expression.op == "fixed":
        return expression.value.content
    return np.float64(expression.value) if expression.op == "const" else expression.value


ZERO = to_expression(0.0)
ONE = to_expression(1.0)
_IDENTITY_ELEMENTS = {"add": ZERO, "mul": ONE, "and": ONE, "or": ZERO}
_ABSORBING_ELEMENTS = {"mul": ZERO, "and": ZERO, "or": ONE}
COMPARISONS = frozenset(("lt", "le", "eq", "ne"))
BOOLEAN_OPERATIONS = COMPARISONS | frozenset(("and", "or", "not", "finite", "present"))


def apply_operation(op: str, *operands: Operand | Callable[..., Any]) -> Term:
    """Return the expression for the operation `op` on `operands`, with constants folded and identities dropped."""
    args = tuple(map(to_expression, operands))
    if op in _IDENTITY_ELEMENTS:
        if _ABSORBING_ELEMENTS.get(op) in args:
            return _ABSORBING_ELEMENTS[op]
        args = tuple(arg for arg in args if arg is not _IDENTITY_ELEMENTS[op])
        if not args:
            return _IDENTITY_ELEMENTS[op]
    equivalent_operand = _find_equivalent_operand(op, args)
    if equivalent_operand is not None:
        return equivalent_operand
    if not any(arg.leaves for arg in args):
        with np.errstate(all="ignore"):
            return to_expression(OPERATIONS[op].numpy_function(*map(get_constant_value, args)))
    return Term(op, args)


def _find_equivalent_operand(op: str, args: tuple[Term, ...]) -> Term | None:
    """Return the one of `args` that the operation `op` on them equals, as x for x / 1, or None."""
    if op in _IDENTITY_ELEMENTS:
        is_redundant = len(args) == 1 and (op in ("add", "mul") or args[0].op in BOOLEAN_OPERATIONS)
        return args[0] if is_redundant else None
    if op == "where" and args[0].op == "const":
        return args[1] if args[0].value else args[2]
    if (op in ("div", "pow") and args[1] is ONE) or (op == "div" and args[0] is ZERO and args[1].leaves):
        return args[0]
    return None


def iterate_subexpressions(expressions: Iterable[Term], skip: Callable[[Term], bool] | None = None) -> Iterator[Term]:
    """Yield each distinct subexpression of `expressions` once, operands first. Subtrees where `skip` is true are
    pruned.
    """
    seen: set[Term] = set()
    stack: list[tuple[Term | None, Iterator[Term]]] = [(None, iter(expressions))]
    while stack:
        for expression in stack[-1][1]:
            if expression not in seen and not (skip and skip(expression)):
                seen.add(expression)
                if expression.args:
                    stack.append((expression, iter(expression.args)))
                    break
                yield expression
        else:
            parent = stack.pop()[0]
            if parent is not None:
                yield parent


def build_presence_conditions(expressions: Collection[Term]) -> list[Term]:
    """Return the conditions that no value read by `expressions` is missing.

    There is one for each column, and one for each label read as a date, since a label such as `NA` is a missing date.
    """
    date_nodes = [
        node for node in iterate_subexpressions(expressions) if node.op == "day" and node.args[0].op == "label"
    ]
    return [apply_operation("present", value) for value in [*find_leaves(expressions, "number", "label"), *date_nodes]]


def rewrite_expression(expression: Term, transform: Callable[[Term], Term]) -> Term:
    """Return `expression` with `transform` applied to each subexpression, bottom-up."""
    rewritten: dict[Term, Term] = {}
    for node in iterate_subexpressions([expression]):
        args = tuple(rewritten[arg] for arg in node.args)
        rewritten[node] = transform(node if args == node.args else apply_operation(node.op, *args))
    return rewritten[expression]


def substitute_subexpressions(expression: Term, replacements: Mapping[Term, Term]) -> Term:
    """Return `expression` with each key of `replacements` replaced by its value, which is not searched further."""
    substituted: dict[Term, Term] = {}
    for node in iterate_subexpressions([expression], replacements.__contains__):
        args = tuple(substituted[arg] if arg in substituted else replacements[arg] for arg in node.args)
        substituted[node] = node if args == node.args else apply_operation(node.op, *args)
    return substituted[expression] if expression in substituted else replacements[expression]


def evaluate_expression(expression: Term, values: Mapping[Term, Any]) -> Any:
    """Evaluate `expression` with NumPy, given the `values` of its leaves or of any subexpressions.

    Domain errors give NaN. A leaf without a value raises `KeyError`.
    """
    if expression in values:
        return values[expression]
    if not expression.args and not expression.leaves:
        return get_constant_value(expression)
    results: dict[Term, Any] = {}
    with np.errstate(all="ignore"):
        for node in iterate_subexpressions([expression], values.__contains__):
            if node.args:
                results[node] = OPERATIONS[node.op].numpy_function(
                    *(results[arg] if arg in results else values[arg] for arg in node.args)
                )
            elif node.leaves:
                raise KeyError(node)
            else:
                results[node] = get_constant_value(node)
    return results[expression]


def find_leaves(expressions: Iterable[Term], *leaf_types: str) -> list[Term]:
    """Return the non-constant leaves of `expressions` whose `op` is in `leaf_types`, in a deterministic order."""
    return [
        node
        for node in iterate_subexpressions(expressions, lambda expression: not expression.leaves)
        if node.op in leaf_types
    ]
