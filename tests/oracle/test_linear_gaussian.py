"""The linear-Gaussian block against dense linear algebra, on the shapes that random small specs do not reach."""

import json

import numpy as np
import pytest
from scipy import stats

import bayesspec
from bayesspec.inference.marginalization.linear_gaussian import least_squares

RNG = np.random.default_rng


def run_inline(model, **data):
    lists = "".join(f"data {name} = {json.dumps(np.asarray(column).tolist())}\n" for name, column in data.items())
    return bayesspec.run(lists + model)


def run_from_csv(directory, model, **data):
    rows = zip(*(np.asarray(column).tolist() for column in data.values()), strict=True)
    (directory / "rows.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in [data, *rows]))
    (directory / "spec.bayes").write_text('data "rows.csv"\n' + model)
    return bayesspec.run(directory / "spec.bayes")


def assert_close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * 1e-2)


def build_indicators(labels):
    return 1.0 * (labels[:, None] == np.unique(labels))


def compute_dense_posterior(design, y, prior_covariance, noise):
    """The posterior mean and covariance, and the log evidence, under a prior with mean 0."""
    marginal = design @ prior_covariance @ design.T + np.diag(noise * np.ones(len(y)))
    gain = np.linalg.solve(marginal, design @ prior_covariance).T
    covariance = prior_covariance - gain @ design @ prior_covariance
    return gain @ y, covariance, stats.multivariate_normal(cov=marginal).logpdf(y)


EFFECTS = """
prior e[g] ~ Normal(0, sd=1)
prior k[g] ~ Normal(0, sd=0.5)
prior f[h] ~ Normal(0, sd=2)
prior t[r] ~ Normal(0, sd=3)
prior b ~ Normal(0, sd=4)
likelihood y ~ Normal(e[g] + k[g] * x + f[h] + t[r] + b * x, sd=w)
query e = posterior(e)
query f = posterior(f)
query gaps = posterior(e - e[0] + b)
query mixed = posterior(e[0] + k[1] - 2 * f[0] + f[1] + t[0])
query z = evidence()
"""


@pytest.mark.parametrize("shape", ["nested", "crossed", "crossed within regions", "nested but for one row"])
@pytest.mark.parametrize("chunk_size", [2_000_000, 50])
def test_group_effects_match_dense_solution(shape, chunk_size, monkeypatch):
    monkeypatch.setattr(least_squares, "_ELEMENT_CHUNK_SIZE", chunk_size)
    rng = RNG(1)
    size = 200
    g = np.arange(size) % 12
    h = {"crossed": rng.integers(0, 6, size), "crossed within regions": g % 2 + 2 * rng.integers(0, 3, size)}
    h = h.get(shape, g % 6)
    h[-1] += 2 * (shape == "nested but for one row")
    x = rng.normal(size=size)
    y = rng.normal(size=size)
    w = rng.uniform(0.5, 2, size)
    r = h % 2
    design = np.column_stack(
        [build_indicators(g), build_indicators(g) * x[:, None], build_indicators(h), build_indicators(r), x]
    )
    mean, covariance, evidence = compute_dense_posterior(
        design, y, np.diag(np.repeat([1, 0.25, 4, 9, 16], [12, 12, 6, 2, 1])), w**2
    )
    identity = np.eye(len(mean))
    combinations = {
        "e": identity[:12],
        "f": identity[24:30],
        "gaps": identity[:12] - identity[0] + identity[-1],
        "mixed": (identity[0] + identity[13] - 2 * identity[24] + identity[25] + identity[30])[None],
    }
    report = run_inline(EFFECTS, g=g, h=h, r=r, x=x, w=w, y=y)
    for name, weights in combinations.items():
        assert report[name].method == "exact"
        assert_close(report[name]["mean"], weights @ mean)
        assert_close(report[name]["sd"], np.sqrt(np.diag(weights @ covariance @ weights.T)))
    assert_close(report["z"]["log_evidence"], evidence)


def test_centered_nesting_equals_sum_of_effects():
    rng = RNG(2)
    g = np.arange(60) % 20
    data = {"g": g, "h": g % 5, "y": rng.normal(size=60)}
    common = "prior v ~ InverseGamma(3, 2)\nprior a ~ Normal(0, var=9 * v)\nquery z = evidence()\n"
    centered = "prior f[h] ~ Normal(a, var=v)\nprior e[g] ~ Normal(f[h], var=v / 2)\n"
    centered += "likelihood y ~ Normal(e[g], var=v)\nquery q = posterior(e[7] - e[2])"
    added = "prior f[h] ~ Normal(0, var=v)\nprior e[g] ~ Normal(0, var=v / 2)\n"
    added += "likelihood y ~ Normal(a + f[h] + e[g], var=v)\nquery q = posterior(e[7] - e[2])"
    shape = (
        9
        + build_indicators(g % 5) @ build_indicators(g % 5).T
        + build_indicators(g) @ build_indicators(g).T / 2
        + np.eye(60)
    )
    first = run_inline(common + centered, **data)
    second = run_inline(common + added, **data)
    for report in (first, second):
        assert_close(report["z"]["log_evidence"], stats.multivariate_t(shape=shape * 2 / 3, df=6).logpdf(data["y"]))
    assert_close(first["q"]["upper"], second["q"]["upper"])


def test_many_flat_intercepts_equal_within_estimator(tmp_path):
    rng = RNG(3)
    levels = 20_000
    g = np.repeat(np.arange(levels), 2)
    x = rng.normal(size=len(g))
    y = rng.normal(size=levels)[g] + 2 * x + rng.normal(size=len(g))
    model = "prior e[g] ~ Flat()\nprior b ~ Flat()\nprior s ~ LogFlat()\nlikelihood y ~ Normal(e[g] + b * x, sd=s)\n"
    report = run_from_csv(tmp_path, model + "query b = posterior(b)\nquery e = mean(e)", g=g, x=x, y=y)
    dx = x[::2] - x[1::2]
    dy = y[::2] - y[1::2]
    slope = dx @ dy / (dx @ dx)
    error = np.sqrt(((dy - slope * dx) ** 2).sum() / (levels - 1) / (dx @ dx))
    assert_close(report["b"]["upper"], stats.t(levels - 1, slope, error).ppf(0.975))
    assert_close(report["e"]["value"], (y - slope * x).reshape(-1, 2).mean(axis=1))


def test_nested_levels_above_dense_limit_are_solved(tmp_path):
    schools = 4000
    g = np.arange(2 * schools)
    y = RNG(4).normal(size=len(g))
    model = "prior e[g] ~ Normal(0, sd=1)\nprior f[h] ~ Normal(0, sd=1)\nlikelihood y ~ Normal(e[g] + f[h], sd=1)\n"
    report = run_from_csv(tmp_path, model + "query f = mean(f)\nquery z = evidence()", g=g, h=g // 2, y=y)
    assert_close(report["f"]["value"], y.reshape(-1, 2).mean(axis=1) / 2)
    assert_close(
        report["z"]["log_evidence"], stats.multivariate_normal(cov=[[3, 1], [1, 3]]).logpdf(y.reshape(-1, 2)).sum()
    )


@pytest.mark.parametrize("spelling", ["cov", "precision"])
@pytest.mark.parametrize("size", [1, 2, 30])
def test_correlated_coefficients_match_dense_solution(spelling, size):
    rng = RNG(5)
    prior_matrix = np.array([[2, 0.9, -0.3], [0.9, 1, 0.2], [-0.3, 0.2, 3]])
    x, u, y = rng.normal(size=(3, size))
    matrix = prior_matrix if spelling == "cov" else np.linalg.inv(prior_matrix)
    model = f"""
    define V = {((matrix + matrix.T) / 2).tolist()}
    prior v ~ InverseGamma(3, 2)
    prior b ~ MultivariateNormal([0, 0, 0], {"cov=v * V" if spelling == "cov" else "precision=V / v"})
    likelihood y ~ Normal(dot(b, [1, x, u]), var=v)
    query b = posterior(b)
    query z = evidence()
    """
    report = run_inline(model, x=x, u=u, y=y)
    design = np.column_stack([np.ones(size), x, u])
    mean, covariance, _ = compute_dense_posterior(design, y, prior_matrix, 1.0)
    shape = design @ prior_matrix @ design.T + np.eye(size)
    variance = (2 + y @ np.linalg.solve(shape, y) / 2) / (3 + size / 2 - 1)
    assert report["b"].method == "exact"
    assert_close(report["b"]["mean"], mean)
    assert_close(report["b"]["sd"], np.sqrt(variance * np.diag(covariance)))
    assert_close(report["z"]["log_evidence"], stats.multivariate_t(shape=shape * 2 / 3, df=6).logpdf(y))


def test_correlated_group_slopes_match_dense_solution():
    rng = RNG(6)
    prior_matrix = np.array([[2, 0.9], [0.9, 1]])
    g = np.arange(30) % 4
    x, y = rng.normal(size=(2, 30))
    model = f"""
    prior m ~ MultivariateNormal([0, 0], cov=[[4, 0], [0, 4]])
    prior b[g] ~ MultivariateNormal(m, cov={prior_matrix.tolist()})
    likelihood y ~ Normal(dot(b[g], [1, x]), sd=1)
    query b = posterior(b)
    query z = evidence()
    """
    design = (build_indicators(g)[:, :, None] * np.column_stack([np.ones(30), x])[:, None]).reshape(30, 8)
    mean, covariance, evidence = compute_dense_posterior(
        design, y, np.kron(np.eye(4), prior_matrix) + np.kron(np.ones((4, 4)), 4 * np.eye(2)), 1
    )
    report = run_inline(model, g=g, x=x, y=y)
    assert_close(report["b"]["mean"], mean)
    assert_close(report["b"]["sd"], np.sqrt(np.diag(covariance)))
    assert_close(report["z"]["log_evidence"], evidence)


@pytest.mark.parametrize("wishart", [False, True])
@pytest.mark.parametrize("size", [1, 25])
def test_multiple_responses_match_matrix_normal(wishart, size):
    rng = RNG(7)
    prior_matrix = np.array([[2.0, 0.5], [0.5, 1]])
    df = 6
    g = np.arange(size) % 3
    x, first, second = rng.normal(size=(3, size))
    prior = (
        f"Wishart({df}, {np.linalg.inv(prior_matrix).round(15).tolist()})"
        if wishart
        else f"InverseWishart({df}, {prior_matrix.tolist()})"
    )
    spread = "precision=S / {}" if wishart else "cov={} * S"
    model = f"""
    define y = [first, second]
    prior S ~ {prior}
    prior a[g] ~ MultivariateNormal([0, 0], {spread.format(4)})
    prior b ~ MultivariateNormal([0, 0], {spread.format(2)})
    likelihood y ~ MultivariateNormal(a[g] + b * x, {spread.format(1)})
    query b = posterior(b)
    query gap = posterior(b[1] - b[2])
    query S = mean(S)
    query z = evidence()
    """
    report = run_inline(model, g=g, x=x, first=first, second=second)
    design = np.column_stack([build_indicators(g), x])
    y = np.column_stack([first, second])
    rows = np.diag([*[4.0] * (design.shape[1] - 1), 2])
    shape = design @ rows @ design.T + np.eye(size)
    mean = rows @ design.T @ np.linalg.solve(shape, y)
    covariance = compute_dense_posterior(design, first, rows, 1.0)[1]
    posterior_matrix = prior_matrix + y.T @ np.linalg.solve(shape, y)
    expected = posterior_matrix / (df + size - 3)
    assert {result.method for result in report.values()} == {"exact"}
    assert_close(report["b"]["mean"], mean[-1])
    assert_close(report["b"]["sd"], np.sqrt(covariance[-1, -1] * np.diag(expected)))
    assert_close(report["gap"]["sd"], np.sqrt(covariance[-1, -1] * (np.trace(expected) - 2 * expected[0, 1])))
    assert_close(report["S"]["value"], ((df + size) * np.linalg.inv(posterior_matrix) if wishart else expected).ravel())
    # The evidence is likelihood times prior over posterior, at any covariance.
    likelihood = stats.matrix_normal(rowcov=shape, colcov=np.eye(2)).logpdf(y)
    ratio = stats.invwishart(df, prior_matrix).logpdf(np.eye(2)) - stats.invwishart(df + size, posterior_matrix).logpdf(
        np.eye(2)
    )
    assert_close(report["z"]["log_evidence"], likelihood + ratio)


def test_indexed_scale_within_groups_matches_dense_solution(tmp_path):
    rng = RNG(8)
    size = 90
    site = rng.integers(0, 2, size)
    arm = rng.integers(0, 2, size)
    g = rng.integers(0, 3, size)
    g[site == 1] %= 2
    x, y = rng.normal(size=(2, size))
    model = """
    by site
    prior v[arm] ~ InverseGamma(3, 2)
    prior b[arm] ~ Normal(0, var=2 * v[arm])
    prior e[arm, g] ~ Normal(0, var=v[arm])
    likelihood y ~ Normal(e[arm, g] + b[arm] * x, var=v[arm])
    query b = mean(b)
    query z = evidence()
    """
    slopes, evidence = np.zeros((2, 2, 2))
    for cell in np.ndindex(2, 2):
        rows = (site == cell[0]) & (arm == cell[1])
        design = np.column_stack([build_indicators(g[rows]), np.sqrt(2) * x[rows]])
        slopes[cell] = np.sqrt(2) * compute_dense_posterior(design, y[rows], np.eye(design.shape[1]), 1.0)[0][-1]
        shape = design @ design.T + np.eye(rows.sum())
        evidence[cell] = stats.multivariate_t(shape=shape * 2 / 3, df=6).logpdf(y[rows])
    report = run_from_csv(tmp_path, model, site=site, arm=arm, g=g, x=x, y=y)
    assert_close(report["b"]["value"], slopes.ravel())
    assert_close(report["z"]["log_evidence"], evidence.sum(axis=1))


@pytest.mark.parametrize("spread", ["LogFlat()", "InverseGamma(3, 2)", "HalfCauchy(1)"])
def test_group_summaries_equal_rows(spread):
    rng = RNG(9)
    counts = np.array([1, 4, 7, 3])
    dose = np.array([0.0, 1, 2.5, 4])
    g = np.repeat(np.arange(4), counts)
    y = rng.normal(size=len(g)) + dose[g]
    means = [y[g == i].mean() for i in range(4)]
    sds = [y[g == i].std(ddof=1) if counts[i] > 1 else 0.0 for i in range(4)]
    model = f"""
    prior v ~ {spread}
    prior a ~ Normal(0, var=5 * v)
    prior b ~ Normal(1, var=v)
    likelihood y ~ Normal(a + b * dose, var=v)
    query b = posterior(b)
    query v = posterior(v)
    query z = {"mean(a)" if spread == "LogFlat()" else "evidence()"}
    """
    raw = run_inline(model, dose=dose[g], y=y)
    summarized = run_inline(model + "data y = summary(n=n, mean=m, sd=s)", dose=dose, n=counts, m=means, s=sds)
    for name, result in raw.items():
        for column in {"mean", "sd", "upper", "value", "log_evidence"} & set(result.columns):
            assert_close(summarized[name][column], result[column], 1e-9 if result.method == "exact" else 1e-5)


NO_ROWS = """
prior v ~ InverseGamma(3, 2)
prior a ~ Normal(1, var=4 * v)
prior b ~ Normal(a, var=v)
likelihood y ~ Normal(a + b * x + b * x^2, var=v) {}
query b = posterior(b)
query z = evidence()
"""


@pytest.mark.parametrize(("condition", "rows"), [("", []), ("if x > 5", [1.0, 2.0])])
def test_empty_data_returns_prior(condition, rows):
    report = run_inline(NO_ROWS.format(condition), x=rows, y=rows)
    assert_close([report["b"]["mean"], report["b"]["sd"], report["z"]["log_evidence"]], [[1], [np.sqrt(5)], [0]])


COLLINEAR = """
prior a ~ Flat()
prior b ~ {}
prior c ~ Flat()
likelihood y ~ Normal(a + b * x + c * (x / 3), sd=1)
query slope = posterior(b + c / 3)
"""


def test_collinear_columns_need_proper_prior():
    x, y = RNG(10).normal(size=(2, 20))
    with pytest.raises(bayesspec.NoAnswer, match=r"`[bc]` is improper"):
        run_inline(COLLINEAR.format("Flat()"), x=x, y=y)
    report = run_inline(COLLINEAR.format("Normal(0, sd=10)"), x=x, y=y)
    assert_close(report["slope"]["mean"], stats.linregress(x, y).slope)
    assert_close(report["slope"]["sd"], 1 / np.sqrt(20 * x.var()))


def test_level_without_rows_is_named_in_error():
    model = 'prior e[g] ~ Flat()\nprior b ~ Flat()\nlikelihood y ~ Normal(e[g] + b * x, sd=1) if g != "q"'
    with pytest.raises(bayesspec.NoAnswer, match="`e` is improper where g is q"):
        run_inline(model, g=["p", "p", "q", "r"], x=[1, 2, 3, 4], y=[2, 1, 4, 3])


def test_level_differences_in_one_row_match_dense_solution():
    rng = RNG(11)
    home = np.arange(40) % 5
    y = rng.normal(size=40)
    away = (home + rng.integers(1, 5, 40)) % 5
    model = "prior s[home] ~ Normal(0, sd=1)\nlikelihood y ~ Normal(s[home] - s[away], sd=2)\nquery s = posterior(s)"
    mean, covariance, _ = compute_dense_posterior(build_indicators(home) - build_indicators(away), y, np.eye(5), 4.0)
    report = run_inline(model, home=home, away=away, y=y)
    assert_close(report["s"]["mean"], mean)
    assert_close(report["s"]["sd"], np.sqrt(np.diag(covariance)))


def test_large_column_offsets_preserve_slope():
    rng = RNG(12)
    x = np.arange(50.0)
    u = rng.integers(0, 9, 50)
    y = rng.integers(0, 99, 50) + x
    model = """
    prior a ~ Flat()
    prior b ~ Flat()
    prior c ~ Flat()
    prior s ~ LogFlat()
    likelihood y ~ Normal(a + b * x + c * u, sd=s)
    query b = posterior(b)
    """
    near = run_inline(model, x=x, u=u, y=y)
    far = run_inline(model, x=x + 1.7e9, u=u, y=y + 1e9)
    assert_close([far["b"]["mean"], far["b"]["sd"]], [near["b"]["mean"], near["b"]["sd"]], 1e-6)


def test_sum_of_500_coefficients_matches_dense_solution(tmp_path):
    rng = RNG(13)
    size = 500
    design = rng.normal(size=(60, size)).round(2)
    y = rng.normal(size=60)
    model = "".join(f"prior b{i} ~ Normal(0, sd=1)\n" for i in range(size))
    model += f"likelihood y ~ Normal({' + '.join(f'b{i} * x{i}' for i in range(size))}, sd=1)\nquery b = posterior(b7)"
    report = run_from_csv(tmp_path, model, y=y, **{f"x{i}": column for i, column in enumerate(design.T)})
    mean, covariance, _ = compute_dense_posterior(design, y, np.eye(size), 1.0)
    assert_close([report["b"]["mean"], report["b"]["sd"]], [[mean[7]], [np.sqrt(covariance[7, 7])]])
