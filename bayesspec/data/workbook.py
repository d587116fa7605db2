"""A reader for spreadsheet workbooks."""

from collections.abc import Iterator

from bayesspec.data import cell_parsing
from bayesspec.data.header_detection import HEADER_SEARCH_ROW_COUNT, NumberedRow, TableLayout, find_header
from bayesspec.data.table_source import InputFile, ReadOptions, TableReader
from bayesspec.errors import SpecError, suggest_closest_name


class WorksheetReader(TableReader):
    """Reads the sheet `options.sheet` of `file`, or else the first visible sheet with the most required columns."""

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        """Read the sheet of `file` that `options` names, or else the one whose header has most required columns."""
        best_match_count = -1
        for sheet_name, rows in _iterate_worksheets(file, options.sheet):
            match_count, header_index = find_header(rows[:HEADER_SEARCH_ROW_COUNT], options.required_columns)
            if rows and match_count > best_match_count:
                best_match_count = match_count
                self._rows = rows[header_index + 1 :]
                _, header_cells = rows[header_index]
                header = list(map(cell_parsing.to_label, header_cells))
                self.layout = TableLayout(
                    header, f"sheet `{sheet_name}` of {file.name}", "row", options.footer_row_count
                )
            if best_match_count == len(options.required_columns):
                break
        if best_match_count < 0:
            raise SpecError(f"{file.name} is empty", fix="A table needs a row that names its columns.")

    def iterate_rows(self) -> Iterator[NumberedRow]:
        """Yield the data rows of the chosen sheet with their row numbers, each as wide as the header."""
        return self.layout.iterate_data_rows(self._rows)


def _iterate_worksheets(file: InputFile, sheet: str | int | None) -> Iterator[tuple[str, list[NumberedRow]]]:
    """Yield the name and rows of every visible sheet of `file`, or only of `sheet` if it is given.

    `sheet` is a case-insensitive name, or else a one-based position among the visible sheets.
    """
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with file.path.open("rb") as stream:
            workbook = CalamineWorkbook.from_filelike(stream)
        names = [metadata.name for metadata in workbook.sheets_metadata if metadata.visible == SheetVisibleEnum.Visible]
        if sheet is not None:
            name_matches = [name for name in workbook.sheet_names if name.casefold() == str(sheet).casefold()]
            position_matches = [name for position, name in enumerate(names, 1) if position == sheet]
            names = name_matches or position_matches
            if not names:
                fix = suggest_closest_name(str(sheet), workbook.sheet_names, "sheets")
                raise SpecError(f"{file.name} has no sheet `{sheet}`", fix=fix)
        for name in names:
            worksheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            yield name, list(enumerate(worksheet.to_python(skip_empty_area=False), 1))
    except CalamineError as error:
        raise SpecError(f"{file.name} cannot be read as a workbook: {error}") from None
