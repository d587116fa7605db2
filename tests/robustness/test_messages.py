"""Common errors in a spec are reported together, each once and with its fix."""

import pytest

import bayesspec
from bayesspec.errors import SpecError, SpecErrorGroup
from bayesspec.options import RunOptions
from bayesspec.registry import load_registry
from bayesspec.runner import load_spec

TABLE = "variant,converted,Order value,visits\nA,1,10.5,3\nB,0,20,4\nA,1,3,5\n"
COIN = "prior p ~ Beta(1, 1); likelihood converted ~ Bernoulli(p)"
LEVELS = "prior p[variant] ~ Beta(1, 1); likelihood converted ~ Bernoulli(p)"


@pytest.fixture
def collect_errors(tmp_path, monkeypatch):
    """Return a function that runs semicolon-separated statements on `TABLE` and returns their errors."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "visits.csv").write_text(TABLE)

    def run_statements(statements, data='data "visits.csv"'):
        with pytest.raises(SpecError) as raised:
            bayesspec.run("\n".join([data, *statements.split("; ")]))
        return raised.value.errors if isinstance(raised.value, SpecErrorGroup) else [raised.value]

    return run_statements


@pytest.mark.parametrize(
    ("statements", "expected_span_text", "expected_fix"),
    [
        ("prior p ~ Beta(1, 1); likelihood convertd ~ Bernoulli(p)", "convertd", "Did you mean `converted`?"),
        ("prior p ~ Beta(1, 1); likelihood clicks ~ Bernoulli(p)", "clicks", "visits.csv are: variant, converted"),
        ("prior m ~ Flat(); likelihood order_value ~ Normal(m, sd=1)", "order_value", "`Order value`? Type the back"),
        ("prior m ~ Flat(); likelihood `log(visits)` ~ Normal(m, sd=1)", "`log(visits)`", "a name under `define`"),
        ("likelihood converted ~ Bernoulli(p); query mean(p)", "p", "Declare an unknown under `prior`"),
        ("prior m ~ dnorm(0, 1)", "dnorm(0, 1)", "Normal(mean, sd=)"),
        ("prior m ~ student_t(3, 0, 1)", "student_t(3, 0, 1)", "Did you mean `StudentT`?"),
        ("prior m ~ Normal(0, sigma=2)", "sigma", "Did you mean `sd`? Write it as Normal(mean, sd=), or with var="),
        ("prior m ~ Dirichlet(1, 1)", "1", "Dirichlet(alpha=[…])"),
        ("prior p ~ Beta(1, 1); likelihood visits ~ Binomial(p, 10)", "10", "Binomial(n, p)"),
        ("prior p ~ Beta(1, 1); likelihood converted ~ Binomial(p, visits)", "converted", "order of the arguments"),
        ("prior s ~ LogFlat(); likelihood visits ~ Censored(Exponential(rate=s))", "Censored", "right=failed == 0"),
        ("prior s ~ LogFlat(); likelihood visits ~ Censored(Exponential(rate=s), right=4)", "visits", "a condition"),
        (f"{LEVELS}; query P(p[B] > 0.5)", "B", 'double quotes: "B"'),
        (f"{LEVELS}; query P(B > 0.5)", "B", 'p["B"]'),
        (f"{LEVELS}; query predictive(converted, variant=B)", "B", 'double quotes: "B"'),
        (f"{COIN} if variant == A", "A", 'double quotes: "A"'),
        (f"{COIN}; query hdi(p)", "hdi(p)", "interval(x, method=hpd)"),
        (f"{COIN}; query a = mean(p); query a * 2", "a", "the name of a query"),
        (f"{COIN}; define z = ln(p); query z", "ln(p)", "log(x)"),
        (f"{COIN}; define a = b; define b = a; define c = a; query c * p", "b", "Break the cycle"),
        (f"{COIN}; define visits = log(visits)", "visits", "hides the column"),
        ("prior visits ~ Flat(); likelihood converted ~ Normal(visits * visits, sd=1)", "visits *", "b_visits"),
        ("prior p ~ Beta(1, 1); likelihood converted ~ Bernoulli(p[variant])", "variant", "as p[variant]"),
        (f"{LEVELS}; prior q ~ Beta(p, 1)", "Beta(p, 1)", "q[variant]"),
    ],
)
def test_single_error_is_reported_once_with_fix(collect_errors, statements, expected_span_text, expected_fix):
    (error,) = collect_errors(statements)
    assert error.span.text.startswith(expected_span_text)
    assert expected_fix in error.fix


def test_label_column_as_numeric_observation_cites_row(collect_errors):
    (error,) = collect_errors("prior p ~ Beta(1, 1); likelihood variant ~ Bernoulli(p)")
    assert "line 2 of visits.csv" in error.cause and 'variant == "A"' in error.fix


def test_negative_scale_from_data_cites_row(collect_errors):
    (error,) = collect_errors("prior s ~ LogFlat(); likelihood converted ~ Normal(0, sd=s * (visits - 4.5))")
    assert "multiply it by -1.5, in line 2" in error.cause


@pytest.mark.parametrize(("label", "warning_count"), [("classic", 0), ("Clasic", 1), ("new", 0)])
def test_label_warning_appears_only_for_misspelling(label, warning_count):
    spec = f'prior p ~ Beta(1, 1)\nlikelihood y ~ Bernoulli(p) if page != "{label}"'
    session = load_spec(spec).open_session(load_registry(()), RunOptions({"page": ["classic", "bold"], "y": [0, 1]}))
    assert session.analysis
    actual = ['Did you mean "classic"?' in text for text in session.scanner.generate_misspelling_warnings()]
    assert actual == [True] * warning_count


def test_undeclared_names_in_one_statement_are_all_reported(collect_errors):
    errors = collect_errors("likelihood sales ~ Binomial(users, share); query share")
    assert [error.span.text for error in errors] == ["sales", "users", "share"]


def test_missing_file_is_reported_with_other_errors(collect_errors):
    errors = collect_errors("prior m ~ Normal(0, 3); likelihood y ~ Normal(m * x, sd=sd(x))", data='data "vists.csv"')
    assert [error.span.line for error in errors] == [1, 2]
    assert "visits.csv" in errors[0].fix


@pytest.mark.parametrize(("file_name", "expected_fix"), [("coin", "coin.yaml"), ("visits.csv", "--data")])
def test_run_on_non_spec_path_suggests_fix(tmp_path, file_name, expected_fix):
    (tmp_path / "coin.yaml").touch()
    with pytest.raises(SpecError) as raised:
        bayesspec.run(tmp_path / file_name)
    assert expected_fix in raised.value.fix
