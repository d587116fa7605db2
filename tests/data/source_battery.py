"""Tests that every source must pass. A subclass supplies the fixture `load_source`, which opens given columns."""

import math
from fractions import Fraction
from functools import reduce

import mpmath
import numpy as np
import pytest

from bayesspec.data.computed_columns import ComputedColumnSource
from bayesspec.errors import SpecError
from bayesspec.expressions import ONE, Aggregate, Term, apply_operation, evaluate_expression
from bayesspec.expressions.aggregates import count, maximum, mean, minimum, scatter, total
from bayesspec.expressions.operations import OPERATIONS


def make_number_leaf(name):
    return Term("number", value=("t", name))


def make_label_leaf(name):
    return Term("label", value=("t", name))


def aggregate_by_key(source, keys, aggregates, where=ONE):
    groups = source.aggregate(keys, aggregates, where)
    rows = {
        tuple(groups.keys[k][i] for k in keys): [groups.values[a][i] for a in aggregates]
        for i in range(groups.group_count)
    }
    assert len(rows) == groups.group_count
    return rows


def read_column(source, leaf, where=ONE):
    return [value for batch in source.batches([leaf], where) for value in batch[leaf].tolist()]


def evaluate_per_row(source, expressions):
    """Evaluate `expressions` in each row, ordered by the column `i`, with NaN for an undefined value."""
    aggregates = [Aggregate("max", expression, where=expression >= -math.inf) for expression in expressions]
    defined = [total(expression >= -math.inf) for expression in expressions]
    rows = aggregate_by_key(source, [make_label_leaf("i")], aggregates + defined)
    values, is_defined = np.split(np.array([rows[(str(i),)] for i in range(len(rows))]).T, 2)
    return np.where(is_defined, values, np.nan)


X, Y, G = make_number_leaf("x"), make_number_leaf("y"), make_label_leaf("g")
OPERAND_VALUES = [
    -1e200,
    -800.0,
    -30.0,
    -3.0,
    -1.0,
    -0.5,
    0.0,
    1e-200,
    1e-9,
    0.3,
    0.5,
    1.0,
    2.0,
    7.25,
    12.0,
    800.0,
    1e200,
]
BINARY_OPS = ["add", "mul", "div", "pow", "lt", "le", "eq", "ne", "and", "or"]
UNARY_OPS = [
    op
    for op, row in OPERATIONS.items()
    if row.sql_template and op not in (*BINARY_OPS, "where", "log_choose", "log_gamma")
]


class SourceBattery:
    def test_invalid_number_in_excluded_row_is_ignored(self, load_source):
        source = load_source(g=["a", "b", "a"], x=["1", "ERR", "3"])
        source.set_row_filter(row_filter := apply_operation("eq", G, "a") & (X > 0))
        assert aggregate_by_key(source, [], [total(X)], row_filter) == {(): [4]}
        assert read_column(source, X, row_filter) == [1, 3]
        source.set_row_filter(X > 0)
        with pytest.raises(SpecError, match="ERR"):
            aggregate_by_key(source, [], [total(X)], X > 0)

    def test_aggregate_by_computed_labels_groups_rows(self, load_source):
        source = ComputedColumnSource(load_source(x=[1.0, 7.0, None, 9.0], y=[1.0, 2.0, 4.0, 8.0]))
        source.add_column("band", apply_operation("where", X > 5, "high", "low"))
        assert aggregate_by_key(source, [make_label_leaf("band")], [total(Y)]) == {
            ("",): [4],
            ("high",): [10],
            ("low",): [1],
        }

    def test_operations_on_extreme_values_match_numpy(self, load_source):
        x, y = (grid.ravel() for grid in np.meshgrid(OPERAND_VALUES, OPERAND_VALUES))
        expressions = (
            [apply_operation(op, X, Y) for op in BINARY_OPS]
            + [apply_operation(op, X) for op in UNARY_OPS]
            + [apply_operation("where", X, Y, 2.0)]
        )
        expressions += [apply_operation("finite", expression) for expression in expressions] + [
            apply_operation(op, X / Y) for op in UNARY_OPS if op != "not"
        ]
        expressions += [X * math.inf, X / Y - X / Y < 1, (X < Y) + (math.inf > X), apply_operation("log", -1 * X) * Y]
        actual = evaluate_per_row(load_source(i=list(range(len(x))), x=x.tolist(), y=y.tolist()), expressions)
        for expression, values in zip(expressions, actual, strict=True):
            np.testing.assert_allclose(
                values, evaluate_expression(expression, {X: x, Y: y}), 1e-12, 1e-290, err_msg=repr(expression)
            )

    def test_log_gamma_and_log_choose_match_mpmath(self, load_source):
        pairs = [
            (1, 0),
            (1, 1),
            (2, 1),
            (5, 2),
            (18, 9),
            (19, 10),
            (40, 40),
            (150, 3),
            (1000, 500),
            (1e9, 1),
            (1e15, 7),
        ]
        pairs += [(1e15, 0), (1e12, 1e12 - 2), (1e9, 4e8), (2.5, 1.25), (1e-8, 0), (0.5, 0.5), (9.999, 3)]
        n, k = ([float(value) for value in side] for side in zip(*pairs, strict=True))
        source = load_source(i=list(range(len(n))), x=n, y=k)
        gammas, chooses = evaluate_per_row(
            source, [apply_operation("log_gamma", X), apply_operation("log_choose", X, Y)]
        )
        with mpmath.workdps(50):
            np.testing.assert_allclose(gammas, [float(mpmath.loggamma(value)) for value in n], 2e-15, 1e-14)
            np.testing.assert_allclose(chooses, [float(mpmath.log(mpmath.binomial(*pair))) for pair in pairs], 2e-14)

    @pytest.mark.parametrize("centers", [(0, 3, -2), (1e9, 1e9, 1e9), (1e9, 0, -1e5)])
    def test_aggregates_far_from_zero_match_exact_arithmetic(self, load_source, centers):
        rng = np.random.default_rng(1)
        g = rng.integers(3, size=300)
        x, w = np.take(centers, g) + rng.normal(size=300), rng.integers(0, 4, size=300) / 2
        names = [" " * int(pad) + "abc"[i] for i, pad in zip(g, rng.integers(3, size=300), strict=True)]
        source = load_source(
            g=[*names, "d", "d", "d"], x=[*x.tolist(), *[1e9 + 0.1] * 3], y=[*w.tolist(), 1.0, 0.5, 3.0]
        )
        aggregates = [count(), total(X), minimum(X), maximum(X), mean(X), scatter(X), mean(X, Y), scatter(X, Y)]
        rows = aggregate_by_key(source, [G], aggregates)
        for i, name in enumerate("abc"):
            values, expected = list(map(Fraction, x[g == i])), []
            for weights in ([1] * len(values), list(map(Fraction, w[g == i]))):
                center = sum(a * b for a, b in zip(weights, values, strict=True)) / sum(weights)
                expected += [center, sum(a * (b - center) ** 2 for a, b in zip(weights, values, strict=True))]
            expected = [len(values), sum(values), min(values), max(values), *expected]
            assert rows[(name,)] == pytest.approx(list(map(float, expected)), rel=1e-12, abs=0)
        assert rows[("d",)][4:] == [1e9 + 0.1, 0.0, 1e9 + 0.1, 0.0]
        assert aggregate_by_key(source, [], [scatter(X)], apply_operation("eq", G, "a"))[()] == pytest.approx(
            [rows[("a",)][5]], rel=1e-12
        )

    def test_sums_at_extreme_scales_keep_precision(self, load_source):
        source = load_source(g=["a", "a", "b", "b", "c"], x=[1e-40, 2e-40, 1e40, 3e40, 0.1])
        rows = aggregate_by_key(source, [G], [total(X), total(1 / (X - 0.1))])
        assert [rows[(g,)][0] for g in "abc"] == pytest.approx([3e-40, 4e40, 0.1], rel=1e-14, abs=0)
        assert rows[("c",)][1] == math.inf

    def test_aggregates_over_no_rows_return_empty_values(self, load_source):
        source = load_source(g=["a", "b"], x=[1.0, 2.0])
        aggregates = [count(), total(X), minimum(X), maximum(X), mean(X), scatter(X)]
        assert aggregate_by_key(source, [], aggregates, X > 5) == {(): [0, 0, math.inf, -math.inf, 0, 0]}
        assert aggregate_by_key(source, [G], aggregates, X > 5) == {}
        limited = [Aggregate(aggregate.kind, aggregate.term, where=X > 1) for aggregate in aggregates]
        assert aggregate_by_key(source, [G], limited) == {
            ("a",): [0, 0, math.inf, -math.inf, 0, 0],
            ("b",): [1, 2, 2, 2, 2, 0],
        }
        assert aggregate_by_key(source, [], [count()]) == {(): [2]}
        assert aggregate_by_key(source, [G], []) == {("a",): [], ("b",): []}

    def test_computed_numeric_column_gives_labels_in_every_query(self, load_source):
        x = [0.0, 1.0, 1.0, 1.0, 5.0, 5.0, None, None]
        source = ComputedColumnSource(load_source(x=x, y=[3.0, 1e9 + 1, 1e9 + 2, 1e9 + 6, 1e-9, 3e-9, 1.0, 2.0]))
        source.add_column("half", X / 2)
        half = make_label_leaf("half")
        labeled_count = Aggregate("sum", ONE, where=apply_operation("present", half))
        actual = aggregate_by_key(source, [half], [labeled_count, scatter(Y)])
        expected = {("0",): [1, 0], ("0.5",): [3, 14], ("2.5",): [2, 2e-18], ("",): [0, 0.5]}
        assert actual == {key: pytest.approx(values, rel=1e-12, abs=0) for key, values in expected.items()}
        assert read_column(source, half, Y < 10) == ["0", "2.5", "2.5", "", ""]
        assert source.locate(Y < 1, [half, X]).values == {half: "2.5", X: 5}

    def test_condition_on_missing_cell_is_unknown(self, load_source):
        source = load_source(g=["a", None, "NA"], x=[1.0, None, 3.0], y=[0.0, 0.0, 1.0])
        conditions = [
            X < 2,
            ~(X < 2),
            apply_operation("ne", X, 1),
            X,
            (X < 2) | ~Y,
            ~(Y & (X < 2)),
            ~apply_operation("present", X),
        ]
        conditions += [~apply_operation("present", G), ~(apply_operation("finite", X) & (X < 2))]
        counts = aggregate_by_key(source, [], [Aggregate("sum", ONE, where=where) for where in conditions])[()]
        assert counts == [1, 1, 1, 2, 2, 3, 1, 1, 2]
        assert read_column(source, G) == ["a", "", "NA"]
        np.testing.assert_array_equal(read_column(source, X), [1, np.nan, 3])

    def test_text_column_is_read_as_numbers_and_labels(self, load_source):
        cells = ["007", "7", " 1,234.5 ", "Yes", "FALSE", "NA", "", "−2e-1", "1 000", ".5"]
        source = load_source(x=cells, y=[1.0] * len(cells))
        np.testing.assert_array_equal(read_column(source, X), [7, 7, 1234.5, 1, 0, np.nan, np.nan, -0.2, 1000, 0.5])
        assert set(aggregate_by_key(source, [make_label_leaf("x")], [total(X > 0)])) == {
            (text.strip(),) for text in cells
        }

    def test_date_comparison_selects_year_first_dates(self, load_source):
        cells = ["2025-12-31", " 2026/01/05", "2026-01-31T23:59:59Z", "2026-02-01 08:00", "05/01/2026", "2026-13-01"]
        source = load_source(g=[*cells, None], x=[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0])
        day = apply_operation("day", G)
        conditions = [(day >= 20260101) & (day <= 20260131), ~(day < 20260201), ~apply_operation("present", day)]
        assert aggregate_by_key(source, [], [Aggregate("sum", X, where=where) for where in conditions])[()] == [
            6,
            8,
            112,
        ]

    @pytest.mark.parametrize("cell", ["oops", "nan", "inf", "1,23,4"])
    def test_invalid_number_error_names_cell_and_row(self, load_source, cell):
        source = load_source(g=["a", "b", "c"], x=["1", "2", cell])
        for run_query in (lambda: aggregate_by_key(source, [G], [total(X)]), lambda: read_column(source, X)):
            with pytest.raises(SpecError, match=f"`x` holds '{cell}' in (row 3|line 4|line 3|a row) of"):
                run_query()

    def test_labels_and_names_with_sql_metacharacters_are_quoted(self, load_source):
        special_labels = ["it's", 'a "b"', "\\", "%s :x ${y} {0}; --", "Zürich", "zürich"]
        name = """a "b" 'c' {0}; %s"""
        source = load_source(**{name: special_labels, "g": special_labels[:1] * 6, "x": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]})
        sums = [
            Aggregate("sum", X, where=apply_operation("eq", make_label_leaf(name), text)) for text in special_labels
        ]
        assert aggregate_by_key(source, [], [*sums, total(apply_operation("ne", make_label_leaf(name), G))])[()] == [
            1,
            2,
            3,
            4,
            5,
            6,
            5,
        ]

    def test_numeric_column_read_as_labels_keeps_digits(self, load_source):
        source = load_source(i=[10, 2**53 + 1, 10], x=[5.0, 2.5, None])
        assert aggregate_by_key(source, [make_label_leaf("i"), make_label_leaf("x")], [count()]).keys() == {
            ("10", "5"),
            (str(2**53 + 1), "2.5"),
            ("10", ""),
        }

    def test_batches_keep_row_order_and_locate_returns_first_match(self, load_source):
        source = load_source(g=["a", " b ", "c", "d"], x=[4.0, -1.0, 3.0, -2.0])
        assert read_column(source, G, X < 4) == ["b", "c", "d"]
        location = source.locate(~apply_operation("finite", apply_operation("log", X)), [X, G])
        assert location.values == {X: -1.0, G: "b"}
        assert location.description.startswith(("row 2 of", "line 3 of", "line 2 of", "a row of"))

    def test_long_sum_and_shared_subexpressions_match_numpy(self, load_source):
        long_sum = reduce(lambda a, i: a + (i + 0.5) * X, range(500), Y)
        shared = reduce(lambda a, _: apply_operation("sqrt", a + a * Y), range(16), X)
        x, y = np.array([1.0, 2.0]), np.array([0.5, 3.0])
        source = load_source(x=x.tolist(), y=y.tolist())
        for expression in (long_sum, shared):
            expected = evaluate_expression(expression, {X: x, Y: y}).sum()
            assert aggregate_by_key(source, [], [total(expression)], expression > 0)[()] == pytest.approx(
                [expected], rel=1e-13
            )
