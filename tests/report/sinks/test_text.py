import re
import unicodedata

import pytest
from report.sinks.samples import SPECIAL_LABELS, make_report, make_result, run_many_levels, run_with_special_labels
from scipy import stats

import bayesspec
from bayesspec.report import console, markdown, prose
from bayesspec.report.terminal import Terminal

PROBABILITY_B_HIGHER = stats.beta(61, 947).expect(stats.beta(44, 964).cdf, lb=0, ub=0.2)
BAYES_FACTOR_AGAINST_HALF = stats.betabinom(20, 2, 2).pmf(14) / stats.binom(20, 0.5).pmf(14)


def measure_width(line):
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in line)


def test_console_report_shows_model_priors_and_methods(report):
    text = str(report)
    assert text.startswith("Does the new checkout convert better?\n")
    assert re.search(r"prior +Beta\(4, 4\)\n.*\n +A +Beta\(44, 964\) .*█", text)
    for part in ("rate[variant] ~ Beta(2 * a, 4)", "11 rows read", "three standard errors", "unused: "):
        assert part in text


@pytest.mark.parametrize(
    ("name", "method", "line"),
    [
        ("average", "exact", "0.666667"),
        ("b_wins", r"quadrature, error \de-\d+", f"{PROBABILITY_B_HIGHER:.4f}"),
        ("range", "exact", "{:.4f} to {:.4f} (90% interval)".format(*stats.beta(16, 8).interval(0.9))),
        ("textbook", "exact", "0.7000, from 0.4572 to 0.8811 (95% confidence interval, Clopper-Pearson)"),
    ],
)
def test_console_single_row_takes_one_line(report, name, method, line):
    heading, answer = repr(report[name]).splitlines()
    assert re.fullmatch(f"{name} = .* ─+ {method}", heading)
    assert answer == f"  {line}"


def test_console_sampled_values_are_rounded_to_error():
    spec = "data y = 14\nprior p ~ Beta(1, 1)\nlikelihood y ~ Binomial(20, p)\nquery posterior(p)"
    heading, *_, names, values = repr(bayesspec.run(spec, engine="sampling")["posterior(p)"]).splitlines()
    actual = dict(zip(names.split(), values.split(), strict=True))
    error = heading.split()[-1]
    assert len(actual["mean"]) == len(error) > len(actual["mode"])
    assert float(actual["mean"]) == pytest.approx(15 / 22, abs=2 * float(error))


@pytest.mark.parametrize(
    ("prior", "posterior"),
    [
        ("Truncated(Beta(3, 5), lower=0.5)", "Truncated(Beta(17, 11), lower=0.5)"),
        ("Mixture([Point(0.5), Beta(1, 1)], weights=[1, 1])", "Mixture([Point(0.5), Beta(15, 7)], weights=[0.4370, "),
    ],
)
def test_console_posterior_uses_spec_syntax(prior, posterior):
    assert posterior in str(bayesspec.run(f"data y = 14\nprior p ~ {prior}\nlikelihood y ~ Binomial(20, p)"))


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
@pytest.mark.parametrize("columns", [50, 80])
def test_console_output_fits_width_and_encoding(report, grouped_report, encoding, columns):
    long_result = make_result(
        "長い" * 60, "mean(x)", "mean", {"a": ["東" * 99, "b"], "c" * 99: ["x" * 99, "y"]}, value=[1, 2]
    )
    for current_report in (
        report,
        grouped_report,
        run_with_special_labels(),
        make_report(long_result, title="語" * 100),
    ):
        text = console.render_report(current_report, Terminal(columns, encoding))
        assert text.encode(encoding).decode(encoding) == text
        assert max(map(measure_width, text.splitlines())) <= columns
        assert not re.search("[\x00-\x09\x0b-\x1f]", text)


def test_console_wide_characters_stay_aligned():
    table = make_result("m", "mean(x)", "mean", {"city": ["東京都", "Oslo"]}, value=[10.25, 2.5])
    assert len({measure_width(line.partition(".")[0]) for line in repr(table).splitlines()[-2:]}) == 1


def test_text_formats_many_levels_are_truncated_with_note():
    report = run_many_levels(5000)
    for text in (str(report), markdown.render_report(report)):
        assert len(text.splitlines()) < 80
        assert "of 5,000 rows" in text
        assert "-o results.csv" in text


@pytest.mark.parametrize(
    ("name", "sentence"),
    [
        ("b_wins", f'The probability that rate["B"] > rate["A"] is {PROBABILITY_B_HIGHER:.1%}.'),
        ("quantiles", f"The 0.05 quantile of p is {stats.beta(16, 8).ppf(0.05):.6f}."),
        ("clinics", "Across 8 values of clinic, the mean of cure runs from 0.3529 (E) to 0.6875 (G)."),
        (
            "bf",
            f"The data favour p != 0.5 over p == 0.5 by a factor of {BAYES_FACTOR_AGAINST_HALF:.3f}: weak evidence.",
        ),
        ("heavy", "abs(idle) has a median of 5.00, and lies between 0.20 and 127.26 with 95% probability."),
    ],
)
def test_describe_result_matches_expected_sentence(report, name, sentence):
    assert "".join(prose.describe_result(report[name])[0]) == sentence


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("centre", "For site = b, there is no answer to posterior(flat.mu)."),
        ("low", "For site = b, there is no answer to check("),
        ("both", "There is no figure for 2 of them."),
        ("winner", "For site = c, the most likely to have the highest flat.p is y, with probability 70.0%."),
        ("models", "For site = a, the most probable model is keen"),
        ("path", "With all the data seen, across 6 rows, the mean of flat.p runs from 0.3333 (site = c, arm = x)"),
        ("gates", "is not met in 4 of 6 rows."),
    ],
)
def test_describe_result_failed_group_is_reported(grouped_report, name, part):
    assert part in " ".join(map("".join, prose.describe_result(grouped_report[name])))


def test_console_requirement_shows_compared_value(report):
    assert repr(report["ship"]).endswith(f"NOT MET (the figure is {stats.beta(16, 8).sf(0.5):.6f})")


def test_describe_result_prediction_names_repeat_and_settings():
    spec = "data y = [3]\ndata t = [2]\nprior r ~ Gamma(1, rate=2)\nlikelihood y ~ Poisson(r * t)"
    (result,) = bayesspec.run(f"{spec}\nquery mean(predictive(y, t=3, repeat=10))").values()
    assert "".join(*prose.describe_result(result)) == "The mean of the total of 10 new values of y with t = 3 is 30."


def test_markdown_special_labels_are_escaped():
    parser = pytest.importorskip("markdown_it").MarkdownIt().enable(["table", "strikethrough"])
    page = parser.render(markdown.render_report(run_with_special_labels()))
    assert not re.search("<(script|a|em|b|img)[ >]", page)
    assert page.count("<tr>") == len(SPECIAL_LABELS) + 1
    assert "<code>a|b`c*_[x](y)</code></td>" in page


@pytest.mark.parametrize("shape", [0.05, 0.3, 0.5])
def test_sparkline_density_with_pole_covers_most_mass(shape):
    spec = f"data k = [0, 0, 0]\nprior rate ~ Gamma({shape}, rate=0.001)\nlikelihood k ~ Poisson(rate)"
    match = re.search(r"\n  (█.*)\n  █.*\n  0 ─+ (\S+)\n", str(bayesspec.run(spec)))
    assert len(match[1]) < 4
    assert 0.95 < stats.gamma(shape, scale=1 / 3.001).cdf(float(match[2])) < 0.9999
