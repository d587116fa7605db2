"""Check that the columns which a spec compares with dates contain dates."""

from bayesspec.data import Source
from bayesspec.data.cell_parsing import CELL_PREVIEW_LENGTH, MISSING_MARKERS
from bayesspec.errors import SpecError
from bayesspec.expressions import Term, apply_operation
from bayesspec.model.compiler import CompiledModels


def build_invalid_date_conditions(models: CompiledModels, table_name: str) -> dict[Term, Term]:
    """Build a condition for each date column of `table_name` in `models`, and map it to the column's leaf.

    It is true where the cell is not a date, in rows that the table's filter does not definitely exclude.
    """
    is_not_excluded = apply_operation("where", ~models.table_filters[table_name], 0, 1)
    columns = (column for column in models.tables.date_columns if column.value[0] == table_name)
    return {is_not_excluded & _build_non_date_condition(column): column for column in columns}


def _build_non_date_condition(column: Term) -> Term:
    """Build the condition that the cell of the label leaf `column` is neither a date nor missing."""
    is_date = apply_operation("present", apply_operation("day", column))
    return apply_operation("and", ~is_date, *(apply_operation("ne", column, marker) for marker in MISSING_MARKERS))


def build_invalid_date_error(source: Source, condition: Term, column: Term) -> SpecError:
    """Build the error that quotes the cell of `column` in the first row of `source` that satisfies `condition`."""
    location = source.locate(condition, [column])
    preview = location.values[column][:CELL_PREVIEW_LENGTH]
    cause = f"the column `{column.value[1]}` holds {preview!r} in {location.description}, which is no date"
    fix = "Write dates with the year first, as 2026-01-31, and leave unknown ones empty or write NA."
    return SpecError(cause, location.span, fix)
