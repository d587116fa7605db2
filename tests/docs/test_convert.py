"""`bayesspec convert` changes a spec's format and never its results."""

import shutil

import pytest
from docs.pages import ROOT, capture_command
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesspec

# Labels and names that YAML would misread without quotes.
LABELS = ["A", "no", "on", "null", "007", "1e3", "a b", "x: y", "#1", "it's", "é", "a, b", "[z]", "-", "~"]
NAMES = ["p", "no", "θ", "weight", "prior", "`my rate`", "`a: b`"]
POSITIVE = st.sampled_from(["1", "2.5", "1e-1", ".5", "2^-1", "(1 + 2) / 4", "3 - (2 - 1)", "-(-2)", "(2^3)^0.5", "k"])
MODELS = [
    ("Beta({}, {})", "Binomial(9, {})"),
    ("Gamma({}, rate={})", "Poisson(2 * {})"),
    ("Normal(-{}, sd={})", "Normal({} - 1, var=k)"),
    ("Mixture([Beta({}, 2), Beta(2, {})], weights=[1, k])", "Geometric({})"),
]
QUERIES = [
    "{u}",
    "quantile({u}, [0.1, 0.9])",
    "interval({u}[{label}], level=0.8)",
    "P(0.1 < {u} < 0.6)",
    "P(not {u} > 0.3)",
    "mean({u}) - (sd({u}) - 1)",
    "mean(predictive(y, g={label}))",
    "sensitivity(mean({u}), k=[1, 3])",
    "require(mean({u}[{label}]) > 0.4)",
    "evidence()",
]


@st.composite
def draw_spec(draw):
    labels = [f'"{label}"' for label in draw(st.lists(st.sampled_from(LABELS), min_size=1, max_size=5))]
    counts = [draw(st.integers(0, 9)) for _ in labels]
    variable = draw(st.sampled_from(NAMES))
    prior, likelihood = draw(st.sampled_from(MODELS))
    statements = [
        f'title "{draw(st.sampled_from(LABELS))}"',
        f"data g = [{', '.join(labels)}]",
        f"data y = {counts}",
        "define k = 1.5  # a comment: with # marks",
        f"prior {variable}[g] ~ {prior.format(draw(POSITIVE), draw(POSITIVE))}",
        f"likelihood y ~ {likelihood.format(f'{variable}[g]')}" + draw(st.sampled_from(["", f" if g == {labels[0]}"])),
    ]
    for index, query in enumerate(draw(st.lists(st.sampled_from(QUERIES), min_size=1, max_size=3, unique=True))):
        name = draw(st.sampled_from(["", f"q{index} = "]))
        statements.append(f"query {name}{query.format(u=variable, label=labels[0])}")
    return "\n".join(draw(st.permutations(statements))) + "\n"


def compute_results(path):
    report = bayesspec.run(path).to_dict()
    return report["title"], [(name, result["method"], result["rows"]) for name, result in report["results"].items()]


def convert_file(path):
    status, text = capture_command("convert", path)
    assert status == 0, text
    converted_path = path.with_name(f"{path.stem}-2{'.bayes' if path.suffix == '.yaml' else '.yaml'}")
    converted_path.write_text(text, "utf-8")
    return converted_path


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(draw_spec())
def test_convert_random_spec_round_trip_preserves_results(tmp_path_factory, text):
    original = tmp_path_factory.mktemp("convert") / "spec.bayes"
    original.write_text(text, "utf-8")
    converted_path = convert_file(original)
    assert compute_results(original) == compute_results(converted_path) == compute_results(convert_file(converted_path))


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "specs" / "course").glob("[01]*")))
def test_convert_course_spec_preserves_results(tmp_path, name):
    original = shutil.copytree(ROOT / "specs" / "course", tmp_path / "course") / name
    assert compute_results(convert_file(original)) == compute_results(original)
