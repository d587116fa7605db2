"""In-memory sources: inline lists and data frames."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from data.source_battery import make_label_leaf, make_number_leaf, read_column

import bayesspec
from bayesspec.data import ArraySource, create_source_from_object, find_column
from bayesspec.errors import SourceDocument, Span, SpecError

COLUMNS = {
    "text": ["a ", None, "NA"],
    "whole": [5.0, None, 2.5],
    "flag": [True, None, False],
    "dense": [1, 2, 3],
    "day": [datetime.datetime(2024, 1, 5), None, datetime.datetime(2024, 1, 5, 9, 30)],
}


@pytest.mark.parametrize(
    "make_table", [dict, pd.DataFrame, lambda columns: pd.DataFrame(columns).convert_dtypes(), pl.DataFrame, pa.table]
)
def test_table_of_any_library_gives_same_values(make_table):
    source = create_source_from_object(make_table(COLUMNS), "data")
    assert {name: read_column(source, make_label_leaf(name)) for name in source.columns} == {
        "text": ["a", "", "NA"],
        "whole": ["5", "", "2.5"],
        "flag": ["1", "", "0"],
        "dense": ["1", "2", "3"],
        "day": ["2024-01-05", "", "2024-01-05 09:30:00"],
    }
    np.testing.assert_array_equal(read_column(source, make_number_leaf("flag")), [1, np.nan, 0])


@pytest.mark.parametrize("make_table", [lambda columns: pd.DataFrame(columns, dtype="Int64"), pl.DataFrame, pa.table])
def test_large_integers_with_missing_value_keep_digits(make_table):
    source = create_source_from_object(make_table({"id": [2**53 + 1, None]}), "data")
    assert read_column(source, make_label_leaf("id")) == [str(2**53 + 1), ""]


def test_malformed_table_raises_error():
    with pytest.raises(SpecError, match="not a table"):
        create_source_from_object([1, 2], "data")
    with pytest.raises(SpecError, match="2 dimensions"):
        read_column(create_source_from_object({"x": np.eye(2)}, "data"), make_number_leaf("x"))
    with pytest.raises(SpecError, match="differ in length"):
        read_column(
            create_source_from_object({"x": [1], "y": [1, 2]}, "data"), make_number_leaf("x"), make_number_leaf("y") > 0
        )


def test_inline_cell_location_has_spec_span():
    document = SourceDocument("spec.yaml", "y: [1, -2, z]")
    spans = [Span(document, 4, 5), Span(document, 7, 9), Span(document, 11, 12)]
    assert ArraySource("y", {"y": ["1", "-2"]}, {"y": spans}).locate(make_number_leaf("y") < 0, []).span == spans[1]
    with pytest.raises(SpecError, match=r"spec\.yaml:1:12"):
        read_column(ArraySource("y", {"y": ["1", "-2", "z"]}, {"y": spans}), make_number_leaf("y"))


def test_find_column_ignores_case_and_spaces_unless_ambiguous():
    source = ArraySource("t", {"Rate": [], "rate": [], " Order  Value": []})
    assert [find_column(source, name) for name in ("rate", "order value", "absent")] == ["rate", " Order  Value", None]
    with pytest.raises(SpecError, match="`Rate` or `rate`"):
        find_column(source, "RATE")


def test_pandas_na_in_list_is_missing():
    table = pd.DataFrame({"g": ["a", None, "a", "a"], "y": [1, 1, None, 0]}).convert_dtypes()
    spec = "prior p[g] ~ Beta(2, 1)\nlikelihood y ~ Bernoulli(p[g])\nquery m = mean(p)"
    assert bayesspec.run(spec, data={name: list(table[name]) for name in table})["m"].value == pytest.approx(3 / 5)
