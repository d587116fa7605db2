import math
from decimal import Decimal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bayesspec import number_format

deterministic = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def get_last_digit_unit(text):
    return Decimal(1).scaleb(Decimal(text).as_tuple().exponent)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"mean": 1000000000.4, "sd": 0.3}, ["1000000000.40", "0.30"]),
        ({"value": 1000000000.4}, ["1000000000.4"]),
        ({"mean": 0.123456, "sd": 0.5, "error": 0.004}, ["0.123", "0.500", "0.004"]),
        ({"value": 12345.678, "error": 20.0}, ["12350", "20"]),
        ({"mean": 3.14159e-12, "sd": 1e-12}, ["3.142e-12", "1.000e-12"]),
        ({"mean": math.inf, "sd": math.nan}, ["inf", "n/a"]),
        ({"lower": 1.2e-9, "upper": 0.99999993}, ["1.2e-9", "0.99999993"]),
        ({"mean": 0.9999999999, "sd": 2312.0, "lower": -4587.2, "upper": 4589.2}, ["1", "2312", "-4587", "4589"]),
        ({"mean": 1e-11, "sd": 2.0, "lower": -3.92, "upper": 3.92}, ["0.000", "2.000", "-3.920", "3.920"]),
        ({"lower": 2.0, "upper": 9.0}, ["2", "9"]),
        ({"bayes_factor": math.inf, "log10": 512.5, "probability": 1.0}, ["3.162e512", "512.5", "> 0.9999999999"]),
        ({"probability": 0.0, "error": 0.0003}, ["< 0.0009", "0.0003"]),
        ({"log_evidence": -math.inf, "probability": 0.0}, ["-inf", "0"]),
    ],
)
def test_format_row_values_examples_match_expected_text(row, expected):
    assert list(number_format.format_row_values(row).values()) == expected


@deterministic
@given(st.floats(0, 1), st.sampled_from([0, 1e-15, 1e-7, 0.003, 0.04]))
def test_format_probability_any_value_is_accurate_and_never_zero_or_one(p, error):
    *bound, text = number_format.format_probability(p, error).split()
    assert 0 < Decimal(text) < 1
    if bound:
        assert p <= float(text) if bound == ["<"] else p >= float(text)
    else:
        assert abs(Decimal(text) - Decimal(p)) <= get_last_digit_unit(text) * Decimal("0.501")
        assert get_last_digit_unit(text) * 10 > error
    assert number_format.format_percent(p, error) not in ("0%", "0.0%", "100%", "100.0%")


@deterministic
@given(st.floats(allow_nan=False, allow_infinity=False), st.floats(min_value=0), st.floats(min_value=0))
@example(10000000000001.0, 0.0, 0.0)
def test_format_row_values_any_mean_is_correctly_rounded(mean, sd, error):
    text = number_format.format_row_values({"mean": mean, "sd": sd, "error": error})["mean"]
    tolerance = max(Decimal(size) if math.isfinite(size) else 0 for size in (error, sd / 1000))
    assert abs(Decimal(text) - Decimal(mean)) <= max(get_last_digit_unit(text) / 2, tolerance)


def test_format_distribution_uses_spec_syntax():
    components = [{"distribution": "Normal", "parameters": {"mean": 0.0, "sd": 1.5}}]
    assert number_format.format_distribution("Beta", {"alpha": 15.0, "beta": 7.0}) == "Beta(15, 7)"
    assert (
        number_format.format_distribution("Mixture", {"weights": [1.0], "components": components})
        == "Mixture([Normal(0, sd=1.5)], weights=[1])"
    )


def test_format_row_values_mean_far_outside_interval_keeps_six_digits():
    actual = number_format.format_row_values(
        {"mean": 1 / 3001, "sd": 0.001**0.5 / 3.001, "lower": 0.0, "upper": 1.89e-12}
    )
    assert list(actual.values()) == ["0.000333222", "0.0105374", "0", "1.89e-12"]
