"""Compare and normalize labels, and convert between category labels and their 1-based codes."""

from collections.abc import Iterable, Sequence
from unicodedata import normalize

from bayesspec.errors import Span, SpecError, suggest_closest_name
from bayesspec.expressions import Term, apply_operation, to_expression
from bayesspec.expressions.dates import is_date
from bayesspec.expressions.pattern_matching import build_conditional, build_sum

_MAX_INTEGER_LABEL = 1e15  # Below this, floats represent every integer exactly and print without an exponent.


def is_text(expression: Term) -> bool:
    """Return whether `expression` is a string constant, a `dim` leaf, or a `where` that selects among those."""
    while expression.op == "where":
        expression = expression.args[2]
    return expression.op in ("text", "dim")


def get_unicode_forms(label: str) -> list[str]:
    """Return the distinct strings among `label`, its NFC form, and its NFD form, which macOS stores."""
    return list(dict.fromkeys([label, normalize("NFC", label), normalize("NFD", label)]))


def normalize_labels(labels: Sequence[str]) -> Sequence[str]:
    """Return `labels` in Unicode form NFC, in which they are matched. If all are ASCII, return the same object."""
    return labels if "".join(labels).isascii() else [normalize("NFC", label) for label in labels]


class LabelVariants:
    """The labels that a prior or a `lookup` lists in several Unicode forms. Each such form is a separate level."""

    def __init__(self) -> None:
        """Start with no label that has several Unicode forms."""
        self.spans: dict[str, Span] = {}
        """The span that lists each such label, keyed by its NFC form."""

    def register_labels(self, labels: Sequence[str], span: Span) -> None:
        """Record those of `labels`, which are listed at `span` for one column, that differ only in Unicode form."""
        nfc_labels = normalize_labels(labels)
        if nfc_labels is labels:
            return
        first_forms: dict[str, str] = {}
        for nfc_label, label in zip(nfc_labels, labels, strict=True):
            if first_forms.setdefault(nfc_label, label) != label:
                self.spans.setdefault(nfc_label, span)

    def normalize_labels(self, labels: Sequence[str]) -> Sequence[str]:
        """Return the forms in which `labels` are matched: NFC, except that a recorded label is unchanged."""
        nfc_labels = normalize_labels(labels)
        if not self.spans:
            return nfc_labels
        label_pairs = zip(nfc_labels, labels, strict=True)
        return [label if nfc_label in self.spans else nfc_label for nfc_label, label in label_pairs]

    def refuse_ambiguous_labels(self, column: str, labels: Iterable[str]) -> None:
        """Raise `SpecError` if one of `labels`, from rows of `column`, could be either of two recorded levels."""
        for label in normalize_labels(list(labels)):
            if label in self.spans:
                cause = (
                    f"the label `{label}` is listed in two Unicode forms, {label!a} and {normalize('NFD', label)!a}, "
                    f"so the rows that have it in `{column}` could belong to either level"
                )
                fix = (
                    "Merge the two entries into one, or rename one. To merge two Beta, Gamma or Dirichlet posteriors, "
                    "add their parameters and subtract those of the original prior once."
                )
                raise SpecError(cause, self.spans[label], fix)


def build_label_match(column: Term, label: str) -> Term:
    """Build the condition that `column` equals `label` in any of its Unicode forms."""
    return apply_operation("or", *(apply_operation("eq", column, form) for form in get_unicode_forms(label)))


def build_text_equality(column: Term, text: str) -> Term:
    """Build the condition that `column` equals `text`. A date matches its entire day, in any date format."""
    if is_date(text):
        return apply_operation("eq", apply_operation("date", column), apply_operation("date", text))
    return build_label_match(column, text)


def convert_to_day(expression: Term, span: Span) -> Term:
    """Convert `expression`, a column or a date literal, to a day number for an ordering comparison.

    Raises `SpecError` at `span` for anything else, since dates are the only ordered strings.
    """
    if expression.op == "number":
        return apply_operation("day", Term("label", value=expression.value))
    if expression.op == "text" and is_date(expression.value):
        return apply_operation("day", expression)
    fix = 'Write a date as "2026-01-31", with no time of day. List other labels, as in a == "x" or a == "y".'
    raise SpecError("only a column and a date have an order; other texts are compared with == and !=", span, fix)


def format_number_label(value: float) -> str:
    """Format `value` as a label: an integer without a decimal point, and any other number by `repr`."""
    is_integer = abs(value) < _MAX_INTEGER_LABEL and value == int(value)
    return str(int(value)) if is_integer else repr(float(value))


def find_label_index(label: str, labels: tuple[str, ...], span: Span) -> int:
    """Return the 0-based index of `label` in `labels`, in any Unicode form, or raise `SpecError` at `span`."""
    *nfc_labels, nfc_label = normalize_labels([*labels, label])
    if nfc_label not in nfc_labels:
        raise SpecError(f"there is no entry `{label}`", span, suggest_closest_name(label, labels, "entries"))
    return nfc_labels.index(nfc_label)


def build_category_code(column: Term, labels: tuple[str, ...]) -> Term:
    """Build the 1-based position in `labels` of each row's label in `column`. It is 0 for any other label."""
    label_column = Term("label", value=column.value)
    return build_sum([build_label_match(label_column, label) * code for code, label in enumerate(labels, 1)])


def select_by_position(position: Term, *items: Term) -> Term:
    """Build the expression that selects one of `items` by the 1-based `position`. It is NaN if that is out of range."""
    selection = to_expression(float("nan"))
    for item_position, item in reversed(list(enumerate(items, 1))):
        selection = build_conditional(apply_operation("eq", position, item_position), item, selection)
    return selection


def decode_category(code: Term, labels: tuple[str, ...] | None) -> Term:
    """Return the numeric value of the 1-based category `code`: its label if all `labels` are numbers, else `code`."""
    try:
        values = [float(label) for label in labels or ()]
    except ValueError:
        return code
    offsets = {value - position for position, value in enumerate(values, 1)}
    if len(offsets) < 2:  # Consecutive labels, or none, need only a shift.
        return code + sum(offsets)
    return select_by_position(code, *map(to_expression, values))
