"""The `read` source. Each text file is tested with both readers: Python for small files, and DuckDB for large."""

import csv
import datetime
import gzip
import io
import json
import math
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from decimal import Decimal

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.source_battery import aggregate_by_key, make_label_leaf, make_number_leaf, read_column
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bayesspec.data import Request, files, find_column
from bayesspec.errors import SpecError
from bayesspec.expressions import apply_operation
from bayesspec.expressions.aggregates import count, mean, scatter, total

SHOP, WAIT = make_label_leaf("shop"), make_number_leaf("wait")
EXPECTED = {("Café",): [2, 1236.0], ("Zürich",): [1, 2.25]}
PLAIN_CSV = "shop,wait\nCafé,1.5\nZürich,2.25\nCafé,1234.5\n"
LONG_CSV = "shop,wait\n" + "a,7\n" * 3000
FUZZ_SETTINGS = settings(
    max_examples=int(os.environ.get("BAYESSPEC_FUZZ", "25")),
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture
def open_file(tmp_path, request):
    def open_file(content=None, name="t.csv", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        source = files.open_file_source(Request([name], options, frozenset(("shop", "wait")), tmp_path))
        request.addfinalizer(source.close)
        return source

    return open_file


@pytest.fixture(params=[files.SMALL_FILE_THRESHOLD_BYTES, 0], ids=["small", "large"])
def small_or_large_reader(request, monkeypatch):
    monkeypatch.setattr(files, "SMALL_FILE_THRESHOLD_BYTES", request.param)


def sum_wait_by_shop(source):
    return aggregate_by_key(
        source,
        [make_label_leaf(find_column(source, "shop"))],
        [count(), total(make_number_leaf(find_column(source, "wait")))],
    )


@pytest.mark.usefixtures("small_or_large_reader")
class TestTextFiles:
    @pytest.mark.parametrize(
        "content",
        [
            PLAIN_CSV.replace("\n", "\r\n").encode("utf-16"),
            PLAIN_CSV.encode("cp1252"),
            PLAIN_CSV.encode("utf-8-sig"),
            gzip.compress(PLAIN_CSV.encode(), mtime=0),
            PLAIN_CSV.replace(",", "\t"),
            "sep=;\n" + PLAIN_CSV.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
            'Waits by shop,\n,\n Shop , WAIT\nCafé ,1.5\n,\n\n Zürich, 2.25\nshop,wait\nCafé,  "1,234.50"'.replace(
                "shop,wait", "Shop,WAIT"
            ),
            PLAIN_CSV + "Total,1238.25\n\nSource: the tills of both shops\n",
        ],
    )
    def test_read_any_encoding_and_layout_gives_same_table(self, open_file, content):
        assert sum_wait_by_shop(open_file(content)) == EXPECTED

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            (LONG_CSV + "a,1,234\n", "line 3002 of t.csv has 3 cells"),
            (LONG_CSV + "a\na,1\n", "line 3002 of t.csv has 1 cell"),
            (LONG_CSV + "a,oops\n", "'oops' in line 3002 of t.csv"),
            (LONG_CSV + '\n,\n"a\nb",1\na,nan\n', "'nan' in line 3006 of t.csv"),
            (LONG_CSV + 'a,"1\na,2\n', "line 3002 of t.csv cannot be read"),
            (LONG_CSV + "Total,5\n", "line 3002 of t.csv looks like a total(.|\n)*footer=1"),
            (LONG_CSV + "Total,5\nAverage,7\n", "line 3002 of t.csv looks like a total(.|\n)*footer=2"),
            (LONG_CSV + "Figures are provisional,\n", "line 3002 of t.csv looks like a total or a note"),
            ("shop;wait\na;1.234\nb;5\n", "could be 1234 or about 1(.|\n)*decimal="),
            ('shop,wait\na,"1,234"\nb,5\n', "could be 1234 or about 1"),
            ("shop\twait\tother\na\t1.234\t2,5\n", "could be 1234 or about 1"),
            ("shop;wait\na;1,5\nb;2.5\n", "decimal mark"),
            (LONG_CSV + 'a,1.5\na,"2,5"\n', "decimal mark"),
            ("shop,wait,wait\na,1,2\n", "2 columns named `wait`"),
            ("\n \n", "is empty"),
            (PLAIN_CSV.encode("utf-16-le"), "encoding="),
        ],
        ids=lambda value: repr(value[-24:]),
    )
    def test_read_malformed_file_error_names_cause(self, open_file, content, message):
        with pytest.raises(SpecError, match=message):
            sum_wait_by_shop(open_file(content))

    @pytest.mark.parametrize(
        ("content", "options", "expected"),
        [
            (LONG_CSV + "a,2.6\n", {}, [3001, 21002.6]),
            (LONG_CSV + ",\n\n \na,yes\nshop,wait\na,1\n", {}, [3002, 21002]),
            (LONG_CSV + "\nFigures are provisional\n", {}, [3000, 21000]),
            ("Title\n\n" + LONG_CSV + "Total,5\n", {"footer": 1.0}, [3000, 21000]),
            ("shop;wait\na;1.234\n", {"decimal": ","}, [1, 1234]),
            ("shop;wait\na;1.234\n", {"decimal": "."}, [1, 1.234]),
            ("shop;wait;other\na;1.234;0,5\n", {}, [1, 1234]),
            ("shop:wait\na:2\n".encode("utf-16-le"), {"delimiter": ":", "encoding": "utf-16-le"}, [1, 2]),
            (LONG_CSV + 'a,"1,234.5"\n', {}, [3001, 22234.5]),
            (LONG_CSV.replace(",", ";") + "a;2,5\n", {}, [3001, 21002.5]),
        ],
        ids=range(10),
    )
    def test_read_irregular_last_rows_or_options_gives_expected_sums(self, open_file, content, options, expected):
        assert sum_wait_by_shop(open_file(content, **options)) == {("a",): pytest.approx(expected, rel=1e-14)}

    @pytest.mark.parametrize("title", ["", "Waits\n"])
    def test_encoding_with_late_non_ascii_byte_is_detected(self, open_file, title):
        content = title + "shop,wait\n" + "abcdefghijklmnopqrstuvwxyz,1\n" * 20_000 + "Café,2\n"
        assert sum_wait_by_shop(open_file(content.encode("cp1252")))["Café",] == [1, 2]

    def test_glob_matches_columns_by_name(self, open_file):
        open_file("shop,wait\nCafé,1.5\n", "a[1].csv")
        open_file("Title\nextra;WAIT;Shop\nx;2.25;Zürich\ny;1234.5;Café\n", "b.csv")
        source = open_file(name="*.csv")
        assert sum_wait_by_shop(source) == EXPECTED
        assert read_column(source, make_label_leaf("extra")) == ["", "x", "y"]
        assert source.locate(WAIT > 2, []).description == "line 3 of b.csv"
        assert [path.name for path in source.files] == ["a[1].csv", "b.csv"]

    def test_header_without_required_columns_is_detected(self, open_file):
        assert list(open_file("A title\n\nstore;delay\na;1,5\nb;2,5\n").columns) == ["store", "delay"]

    def test_standard_input_is_spooled_and_removed(self, open_file, monkeypatch, tmp_path):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PLAIN_CSV.encode())))
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        source = open_file(name="-")
        assert sum_wait_by_shop(source) == sum_wait_by_shop(source) == EXPECTED
        source.close()
        assert not list(tmp_path.iterdir())

    def test_json_cells_keep_their_types(self, open_file):
        records = [{"shop": 5.0, "wait": "1,5"}, {"wait": 1.234, "shop": 5}, {"shop": True, "wait": True, "z": [1]}]
        for text in ("\n".join(map(json.dumps, records)), json.dumps(records, indent=1)):
            assert sum_wait_by_shop(open_file(text, "t.json")) == {("5",): [2, 2.734], ("true",): [1, 1]}


def test_batches_after_read_mode_fallback_yield_each_row_once(open_file):
    source = open_file("shop,wait\n" + "".join(f"a,{i}\n" for i in range(600_000)) + "a,yes\n")
    assert read_column(source, WAIT) == [*range(600_000), 1]


def test_parallel_sums_in_any_row_order_are_identical(open_file, tmp_path):
    rng = np.random.default_rng(0)
    shop, wait = rng.integers(50, size=500_000), rng.lognormal(size=500_000)
    aggregates, results = [total(WAIT), mean(WAIT), scatter(WAIT)], []
    for order in (slice(None), slice(None, None, -1)):
        pq.write_table(pa.table({"shop": shop[order], "wait": wait[order]}), tmp_path / "t", row_group_size=50_000)
        results.append(aggregate_by_key(open_file(name="t"), [SHOP], aggregates))
    assert results[0] == results[1]
    assert results[0][("7",)][0] == pytest.approx(math.fsum(wait[shop == 7]), rel=3e-16)


def test_parquet_types_convert_to_labels_and_numbers(open_file, tmp_path):
    timestamps = [datetime.datetime(2024, 1, 5), datetime.datetime(2024, 1, 5, 9, 30)]
    columns = {"day": [datetime.date(2024, 1, 5), None], "at": timestamps, "ok": [True, None], "x": [math.nan, 2.0]}
    pq.write_table(pa.table(columns | {"money": [Decimal("1.25"), Decimal("3")]}), tmp_path / "t")
    source = open_file(name="t")
    assert [read_column(source, make_label_leaf(name)) for name in source.columns] == [
        ["2024-01-05", ""],
        ["2024-01-05", "2024-01-05 09:30:00"],
        ["true", ""],
        ["", "2"],
        ["1.25", "3"],
    ]
    assert aggregate_by_key(
        source, [], [total(make_number_leaf("x") > 1), total(apply_operation("present", make_number_leaf("x")))]
    ) == {(): [1, 1]}
    assert read_column(source, make_number_leaf("money")) == [1.25, 3]
    with pytest.raises(SpecError, match="'2024-01-05' in row 1 of t"):
        read_column(source, make_number_leaf("day"))


def test_workbook_sheet_is_detected_or_selected(open_file, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this file"])
    sheet = workbook.create_sheet("Waits")
    for row in [["Title"], [], ["shop", "wait"], [7, 1.5], [datetime.date(2024, 1, 5), "2"], [True, 1], ["Total", 4.5]]:
        sheet.append([None, *row])
    workbook.save(tmp_path / "t.xlsx")
    source = open_file(name="t.xlsx")
    assert sum_wait_by_shop(source) == {("7",): [1, 1.5], ("2024-01-05",): [1, 2], ("true",): [1, 1]}
    assert source.locate(WAIT > 1.5, []).description == "row 5 of sheet `Waits` of t.xlsx"
    assert sum_wait_by_shop(open_file(name="t.xlsx", sheet=2.0)) == sum_wait_by_shop(source)
    with pytest.raises(SpecError, match="Did you mean `Waits`"):
        open_file(name="t.xlsx", sheet="Wait")


@pytest.mark.parametrize(
    ("content", "name", "options", "message"),
    [
        (None, "absent.csv", {}, "there is no such file as absent.csv"),
        (None, "file:///t.csv", {}, "local files only"),
        (None, ".", {}, "is a directory"),
        (gzip.compress(PLAIN_CSV.encode(), mtime=0)[:-12], "t.csv.gz", {}, "cannot read t.csv.gz"),
        (b"PAR1 broken", "t.parquet", {}, "cannot read t.parquet"),
        (b"PK\x03\x04 broken", "t.xlsx", {}, "as a workbook"),
        ('{"a": 1}\n{"a"', "t.jsonl", {}, "line 2 of t.jsonl is not JSON"),
        (PLAIN_CSV, "t.csv", {"encoding": "zip"}, "not an encoding"),
        (PLAIN_CSV, "t.csv", {"delimiter": ";;"}, "one character"),
    ],
)
def test_read_unreadable_file_or_invalid_option_raises_error(open_file, content, name, options, message):
    with pytest.raises(SpecError, match=message):
        open_file(content, name, **options)


def test_heavy_libraries_are_imported_only_when_needed(tmp_path):
    (tmp_path / "t.csv").write_text(PLAIN_CSV, encoding="utf-8")
    pq.write_table(pa.table({"wait": [1.0]}), tmp_path / "t.parquet")
    script = """
import sys, pathlib
from bayesspec.data import Request, files
from bayesspec.expressions import ONE, Aggregate, Term
wait = Term("number", value=("t", "wait"))
for name in ("t.csv", "t.parquet"):
    source = files.open_file_source(Request([name], {}, frozenset(), pathlib.Path()))
    source.aggregate([], [Aggregate("sum", wait)], ONE), list(source.batches([wait], ONE))
    print(*sorted({"duckdb", "pandas", "pyarrow", "sqlalchemy"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "\nduckdb\n"


def read_with_both_readers(directory, content):
    """Return the rows that the Python and DuckDB readers parse from `content`, with None for an error."""
    (directory / "t.csv").write_bytes(content)
    results = []
    for threshold_bytes in (files.SMALL_FILE_THRESHOLD_BYTES, 0):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(files, "SMALL_FILE_THRESHOLD_BYTES", threshold_bytes)
            try:
                with closing(
                    files.open_file_source(Request(["t.csv"], {}, frozenset(("shop", "wait")), directory))
                ) as source:
                    has_columns = {"shop", "wait"} <= {find_column(source, "shop"), find_column(source, "wait")}
                    results.append(
                        list(zip(read_column(source, SHOP), map(repr, read_column(source, WAIT)), strict=True))
                        if has_columns
                        else None
                    )
            except SpecError:
                results.append(None)
    return results


@FUZZ_SETTINGS
@given(
    st.lists(st.tuples(st.text('ab é,;\t"\n#\\', max_size=6), st.floats(allow_nan=False, allow_infinity=False))),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-16", "utf-8-sig"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_fuzzed_tables_round_trip(tmp_path, rows, delimiter, encoding, newline):
    rows = [("first", 0.5), *[("x", 1.0)] * 15, *rows, *[("x", 1.0)] * 25]
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=newline)
    writer.writerows([("shop", "wait"), *rows])
    expected = [(shop.strip(), repr(wait)) for shop, wait in rows]
    assert read_with_both_readers(tmp_path, text.getvalue().encode(encoding)) == [expected] * 2


CSV_TOKENS = [
    *',,,\n\n\r" ;\t\0.-e1205a\u00a0',
    '""',
    "\r\n",
    "NA",
    "yes",
    "nan",
    "a,1\n",
    "a,2.5\n",
    "shop,wait\n",
    "Total",
]


@FUZZ_SETTINGS
@given(st.lists(st.sampled_from(CSV_TOKENS), max_size=10).map("".join), st.booleans())
def test_fuzzed_corruption_gives_same_result_in_both_readers(tmp_path, corruption, at_end):
    content = "shop,wait\n" + "a,1.5\n" * 2100 + corruption + ("" if at_end else "\n" + "b,2\n" * 30)
    small, large = read_with_both_readers(tmp_path, content.encode())
    assert large == small


@FUZZ_SETTINGS
@given(st.binary(max_size=60), st.sampled_from([b"", b"shop,wait\n", b"\xff\xfe", b"\x1f\x8b", b'{"shop":']))
def test_fuzzed_bytes_give_same_result_in_both_readers(tmp_path, random_bytes, prefix):
    small, large = read_with_both_readers(tmp_path, prefix + random_bytes)
    assert large == small


def test_parquet_nan_omitted_from_statistics_is_missing(open_file, tmp_path):
    pq.write_table(pa.table({"shop": ["a"] * 3, "wait": [1.0, 2.0, np.nan]}), tmp_path / "t.parquet")
    assert aggregate_by_key(
        open_file(name="t.parquet"), [], [count(), total(WAIT)], apply_operation("present", WAIT)
    ) == {(): [2, 3]}
