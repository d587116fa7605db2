"""The content of a saved prior, the cases that are refused, and compatibility with format 1."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from report.saved_prior.batches import (
    Case,
    assert_batches_match_single_run,
    assert_results_equal,
    build_spec,
    generate_columns,
)
from scipy import stats

import bayesspec
from bayesspec import NoAnswer, SpecError

FORMAT_1 = Path(__file__).parent / "format1"
COIN = "likelihood hit ~ Bernoulli(p)\nquery p = p\n"
ROLLING = 'prior: saved.yaml\nlikelihood:\n  hit: Bernoulli(p)\nsinks:\n  - json\n  - prior("saved.yaml")\n'


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def write_hits_csv(name, *values):
    return write_file(name, "hit\n" + "".join(f"{value}\n" for value in values))


def save_first_batch(data=None):
    bayesspec.run("prior p ~ Beta(1, 1)\n" + COIN, data or write_hits_csv("monday.csv", 1, 1, 0), output="saved.yaml")
    return Path("saved.yaml").read_text()


def run_next_batch(data, **options):
    return bayesspec.run('prior "saved.yaml"\n' + COIN, data, **options)["p"].rows[0]["parameters"]


def run_command(*arguments, text=None):
    command = [sys.executable, "-m", "bayesspec", "run", *arguments]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


def test_saved_prior_is_plain_yaml():
    content = yaml.safe_load(save_first_batch())
    assert (content["format"], content["prior"]) == (2, {"p": "Beta(3, 2)"})
    assert [(entry["data"], entry["rows"]) for entry in content["counted"]] == [("monday.csv", 3)]


def test_saved_prior_numbers_round_trip_exactly():
    bayesspec.run(
        "data t = [0.1, 0.2]\nprior r ~ Gamma(1 / 3, rate=1e-300)\nlikelihood t ~ Exponential(rate=r)", output="b.yaml"
    )
    assert bayesspec.run('prior "b.yaml"\nquery r = r')["r"].rows[0]["parameters"] == {
        "shape": 1 / 3 + 2,
        "rate": 0.1 + 0.2,
    }


def test_rolling_prior_from_command_line_counts_batches_once():
    write_file("spec.yaml", ROLLING)
    write_file("saved.yaml", "prior:\n  p: Beta(1, 1)\n")
    assert run_command("spec.yaml", "--data", write_hits_csv("monday.csv", 1, 1, 0)).returncode == 0
    assert run_command("spec.yaml", "--data", "-", text="hit\n1\n").returncode == 0
    before = Path("saved.yaml").read_text()
    for process in (
        run_command("spec.yaml", "--data", "monday.csv"),
        run_command("spec.yaml", "--data", "-", text="hit\n1\n"),
    ):
        assert (process.returncode, "--recount" in process.stderr) == (2, True)
    assert Path("saved.yaml").read_text() == before
    document = json.loads(run_command("spec.yaml", "--data", "monday.csv", "--recount").stdout)
    assert document["results"]["posterior(p)"]["rows"][0]["parameters"] == {"alpha": 6, "beta": 3}
    assert len(yaml.safe_load(Path("saved.yaml").read_text())["counted"]) == 2


def test_counted_file_copy_in_glob_is_refused():
    save_first_batch()
    write_hits_csv("week-1.csv", 1, 1, 0)
    write_hits_csv("week-2.csv", 0)
    with pytest.raises(SpecError, match=r"already counted 3 rows from monday.csv.*week-1.csv"):
        run_next_batch("week-*.csv")


def test_counted_file_after_growth_is_refused():
    save_first_batch(write_hits_csv("log.csv", *[1, 0] * 6))
    with pytest.raises(SpecError, match=r"rows 1 to 12 of the 13 used rows of log\.csv"):
        run_next_batch(write_hits_csv("log.csv", *[1, 0] * 6, 1))


def test_counted_short_common_prefix_is_accepted():
    save_first_batch()
    assert run_next_batch(write_hits_csv("tuesday.csv", 1, 1, 0, 1)) == {"alpha": 6, "beta": 3}


def test_counted_empty_batch_is_accepted_again():
    save_first_batch(write_hits_csv("monday.csv"))
    assert run_next_batch(write_hits_csv("tuesday.csv")) == {"alpha": 1, "beta": 1}


def test_counted_in_memory_data_are_refused():
    bayesspec.run("data hit = [1, 0, 1]\nprior p ~ Beta(1, 1)\n" + COIN, output="saved.yaml")
    with pytest.raises(SpecError, match="already counted"):
        run_next_batch({"hit": np.array([1, 0, 1])})
    assert (
        run_next_batch({"hit": [1, 0, 1]}, recount=True)
        == run_next_batch({"hit": [0, 1, 1]})
        == {"alpha": 5, "beta": 3}
    )


def test_load_truncated_file_raises():
    text = save_first_batch()
    for length in range(len(text) - 1):
        write_file("saved.yaml", text[:length])
        with pytest.raises(SpecError):
            run_next_batch({"hit": [1]})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format: 2", "format: 3\nnovelty: {{", "has the format 3"),
        ("format: 2", "format: one", "has the format one"),
        ("counted:\n", "countd:\n", "Did you mean `counted`"),
        ("counted:\n", 'counted:\n  - sha256: "x"\n', "no valid `sha256`"),
        ('hashes: "', 'hashes: "x', "no valid .* `fingerprints`"),
        ('hashes: "', 'hashes: "AAAA" #', "no valid .* `fingerprints`"),
        ("rows: 3", "rows: 0", "no valid .* `fingerprints`"),
        ("Beta(3, 2)", "Beta(3, -2)", r"saved.yaml:\d+:\d+: error: `beta`"),
        ("format: 2", "format: 2\nhelpers: 3", "is a list"),
    ],
)
def test_load_corrupted_file_raises(old, new, message):
    write_file("saved.yaml", save_first_batch().replace(old, new))
    with pytest.raises(SpecError, match=message):
        run_next_batch({"hit": [1]})


def test_load_edited_prior_is_used():
    write_file(
        "saved.yaml",
        save_first_batch().replace("Beta(3, 2)", "Beta(3 / 2, 2 / 2)  # half the weight").replace("\n", "\r\n"),
    )
    assert run_next_batch({"hit": [1]}) == {"alpha": 2.5, "beta": 1}


def test_load_duplicate_declaration_raises():
    save_first_batch()
    with pytest.raises(SpecError, match="declared twice"):
        bayesspec.run('prior "saved.yaml"\nprior p ~ Beta(1, 1)\n' + COIN, {"hit": [1]})


def test_load_candidate_model_overrides_saved_prior():
    save_first_batch()
    text = 'prior "saved.yaml"\nmodel same {}\nmodel fair { define p = 0.5 }\nquery c = compare()\n' + COIN
    assert bayesspec.run(text, {"hit": [1]})["c"]["log_evidence"] == pytest.approx(np.log([3 / 5, 1 / 2]))


def test_load_grouped_prior_without_by_raises():
    bayesspec.run("by site\nprior p ~ Beta(1, 1)\n" + COIN, generate_columns(), output="saved.yaml")
    with pytest.raises(SpecError, match="Add `site` under `by`"):
        run_next_batch({"hit": [1]})


def test_default_queries_exclude_helpers():
    statements = "likelihood y ~ Normal(0, sd=sigma)\n"
    bayesspec.run("prior sigma ~ LogFlat()\n" + statements, {"y": [1, 2]}, output="saved.yaml")
    report = bayesspec.run('prior "saved.yaml"\n' + statements, {"y": [3]})
    assert report["posterior(sigma)"]["median"] == pytest.approx(stats.gamma(1.5, scale=1 / 7).median() ** -0.5)
    assert len(report) == 1


def test_save_forced_engine_writes_same_file():
    text = save_first_batch()
    bayesspec.run("prior p ~ Beta(1, 1)\n" + COIN, "monday.csv", output="other.yaml", engine="quadrature")
    assert Path("other.yaml").read_text() == text


def test_save_shifted_poisson_by_level_is_exact():
    statements = "likelihood seen ~ Binomial(n[pond], 0.25)\nquery m = mean(n)"
    bayesspec.run("prior n[pond] ~ Poisson(8)\n" + statements, {"pond": ["a"], "seen": [3]}, output="saved.yaml")
    means = bayesspec.run('prior "saved.yaml"\n' + statements, {"pond": ["a", "b"], "seen": [5, 1]})["m"]["value"]
    n = np.arange(100)
    joint = stats.poisson(8).pmf(n) * stats.binom(n, 0.25).pmf(3) * stats.binom(n, 0.25).pmf(5)
    assert means == pytest.approx([joint @ n / joint.sum(), 1 + 6])


def test_save_prior_with_column_reduction_keeps_value():
    statements = "likelihood y ~ Normal(mu, sd=1)\nquery m = mean(mu)"
    bayesspec.run("prior mu ~ Normal(mean(y), sd=1)\n" + statements, {"y": [1, 3]}, output="saved.yaml")
    assert bayesspec.run('prior "saved.yaml"\n' + statements, {"y": [10]})["m"].value == pytest.approx(
        (2 + 1 + 3 + 10) / 4
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("prior p ~ Truncated(Normal(0.5, sd=1), lower=0, upper=1)\nlikelihood hit ~ Bernoulli(p)", "no closed form"),
        ("model a { define p = 0.5 }\nmodel b { prior p ~ Beta(1, 1) }\nlikelihood hit ~ Bernoulli(p)", "rival models"),
        ("define c = x - mean(x)\nprior b ~ Flat()\nlikelihood y ~ Normal(b * c, sd=1)", r"mean\(x\)` will differ"),
        ("by g\nprior b ~ Flat()\nlikelihood y ~ Normal(b * x / sd(x), sd=1)", r"sd\(x\)` will differ"),
        ('by g\nprior r ~ LogFlat()\nlikelihood t ~ Exponential(rate=r) if g != "e"', "where g is e.*improper"),
        ("prior c[g] ~ Bernoulli(0.5)\nlikelihood y ~ Normal(c[g], sd=1)", "sum over each level"),
        (
            'prior b[g] ~ MultivariateNormal([0, 0], cov=[[2, 1], [1, 2]], labels=["level", "slope"])\n'
            "likelihood y ~ Normal(dot(b[g], [1, x]), sd=1)",
            "loses its labels",
        ),
        (
            "define f = 2\nprior m ~ BetaBinomial(9, 1, 1)\n"
            "likelihood f ~ Hypergeometric(population=9, successes=m, draws=4)",
            "cannot name",
        ),
        (
            "by site\nprior a[g] ~ Normal(0, sd=1)\nprior b[day] ~ Normal(0, sd=1)\n"
            "likelihood y ~ Normal(a[g] + b[day], sd=1)",
            "several levels",
        ),
    ],
)
def test_save_without_exact_form_raises_and_writes_nothing(text, reason):
    with pytest.raises(NoAnswer, match=reason):
        bayesspec.run(text + "\nquery 1", generate_columns(), output=["saved.yaml", "answers.json"])
    assert not list(Path().iterdir())


def test_save_many_levels_matches_single_run():
    rng = np.random.default_rng(1)
    labels = np.char.add("item ", np.arange(3000).astype(str))
    data = {"g": rng.choice(labels, 8000), "hit": rng.integers(0, 2, 8000)}
    statements = "likelihood hit ~ Bernoulli(p[g])\nquery m = mean(p)"
    bayesspec.run("prior p[g] ~ Beta(1, 2)\n" + statements, {k: v[:4000] for k, v in data.items()}, output="saved.yaml")
    result = bayesspec.run('prior "saved.yaml"\n' + statements, {k: v[4000:] for k, v in data.items()})["m"]
    observed_labels, level_indices = np.unique(data["g"], return_inverse=True)
    expected = (1 + np.bincount(level_indices, data["hit"])) / (3 + np.bincount(level_indices))
    assert dict(zip(result["g"], result["value"], strict=True)) == pytest.approx(
        dict(zip(observed_labels, expected, strict=True))
    )


PLUGIN = '''
import numpy as np
from bayesspec.plugin import Family, count, distributions, hookimpl, total


class Proportion(distributions.Beta):
    """A beta under another name, which only this plugin's family takes."""


class ProportionBernoulli(Family):
    name, prior, likelihood, slot = "proportion-Bernoulli", Proportion, distributions.Bernoulli, "p"

    def statistics(self, row):
        return {"n": count(), "hits": total(row.y)}

    def update(self, prior, s):
        return Proportion(prior.alpha + s.hits, prior.beta + s.n - s.hits)

    def log_likelihood(self, theta, s):
        return s.hits * np.log(theta) + (s.n - s.hits) * np.log1p(-theta)


@hookimpl
def bayesspec_distributions():
    return [Proportion]


@hookimpl
def bayesspec_families():
    return [ProportionBernoulli()]
'''


def test_save_plugin_family_matches_single_run(tmp_path):
    case = Case("prior p[g] ~ Proportion(1, 2)", "likelihood hit ~ Bernoulli(p[g])", ["p"])
    assert "p[g]: Proportion(1, 2)" in assert_batches_match_single_run(
        case, tmp_path, [write_file("proportion.py", PLUGIN)]
    )


FORMAT_1_CASE = Case(
    """prior p[arm] ~ Mixture([Point(0.5), Truncated(Beta(1, 2), upper=0.9)], weights=[1, 3])
    prior shares[arm] ~ Dirichlet([1, 2], labels=["bus", "car"])
    prior sigma ~ LogFlat()
    prior slope ~ Flat()
    prior a[arm] ~ Normal(0, sd=2 * sigma)
    prior e[day] ~ Normal(0, sd=sigma)
    prior cost ~ Normal(3 * slope, sd=1)""",
    """likelihood hit ~ Bernoulli(p[arm])
    likelihood mode ~ Categorical(shares[arm])
    likelihood y ~ Normal(a[arm] + e[day] + slope * x, sd=sigma)""",
    ["mean(p)", "mean(shares)", "sigma", "slope", "a", "e", "mean(cost)"],
)


def test_save_variables_without_data_are_kept():
    statements = "likelihood hit ~ Bernoulli(p[arm])\nquery 1"
    empty_data = {"arm": [], "day": [], "hit": []}
    bayesspec.run(f'prior "{(FORMAT_1 / "belief.yaml").as_posix()}"\n{statements}', empty_data, output="saved.yaml")
    expected = bayesspec.run(
        build_spec(FORMAT_1_CASE.prior, FORMAT_1_CASE.other_statements, FORMAT_1_CASE.queries), FORMAT_1 / "*.csv"
    )
    assert_results_equal(
        expected,
        bayesspec.run(
            build_spec('prior "saved.yaml"', FORMAT_1_CASE.other_statements, FORMAT_1_CASE.queries),
            FORMAT_1 / "second.csv",
        ),
    )
    assert "e_shared" in yaml.safe_load(Path("saved.yaml").read_text(encoding="utf-8"))["helpers"]


def test_load_format_1_matches_single_run():
    """format1/belief.yaml was saved from first.csv by the first release, and must never be written again."""
    saved = build_spec(
        f'prior "{(FORMAT_1 / "belief.yaml").as_posix()}"', FORMAT_1_CASE.other_statements, FORMAT_1_CASE.queries
    )
    expected = bayesspec.run(
        build_spec(FORMAT_1_CASE.prior, FORMAT_1_CASE.other_statements, FORMAT_1_CASE.queries), FORMAT_1 / "*.csv"
    )
    assert_results_equal(expected, bayesspec.run(saved, FORMAT_1 / "second.csv"))
    with pytest.raises(SpecError, match="already counted"):
        bayesspec.run(saved, FORMAT_1 / "first.csv")
