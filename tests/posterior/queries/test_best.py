"""`best` against dense sums of scipy.stats densities."""

import numpy as np
import pytest
from scipy import integrate, stats

import bayesspec

ALTERNATIVE_SETS = {
    "very different scales": {"Beta(250000, 4750000)": stats.beta(250000, 4750000), "Beta(3, 50)": stats.beta(3, 50)},
    "poles at zero": {
        "Beta(0.5, 20)": stats.beta(0.5, 20),
        "Beta(0.5, 30)": stats.beta(0.5, 30),
        "Beta(1, 40)": stats.beta(1, 40),
    },
    "different supports": {
        "Normal(1, sd=2)": stats.norm(1, 2),
        "Gamma(3, rate=2)": stats.gamma(3, scale=0.5),
        "Uniform(0, 3)": stats.uniform(0, 3),
    },
    "heavy tails": {"StudentT(3, 0, scale=1)": stats.t(3), "StudentT(4, 1, scale=2)": stats.t(4, 1, 2)},
}


@pytest.mark.parametrize("goal", ["max", "min"])
@pytest.mark.parametrize("alternatives", ALTERNATIVE_SETS.values(), ids=ALTERNATIVE_SETS)
def test_best_independent_list_matches_numerical_integration(alternatives, goal):
    names = [f"x{i}" for i in range(len(alternatives))]
    spec = "".join(f"prior {name} ~ {prior}\n" for name, prior in zip(names, alternatives, strict=True))
    result = bayesspec.run(spec + f"query q = best([{', '.join(names)}], goal={goal})")["q"]
    scores = np.linspace(-8, 8, 40_001)
    distributions = list(alternatives.values())
    expected_probabilities = []
    expected_extreme = 0.0
    for distribution in distributions:
        x = np.where(scores < 0, distribution.ppf(stats.norm.cdf(scores)), distribution.isf(stats.norm.sf(scores)))
        win_probability = np.prod(
            [(other.cdf if goal == "max" else other.sf)(x) for other in distributions if other is not distribution],
            axis=0,
        )
        expected_probabilities.append(integrate.simpson(win_probability * stats.norm.pdf(scores), x=scores))
        expected_extreme += integrate.simpson(x * win_probability * stats.norm.pdf(scores), x=scores)
    assert result.method == "quadrature"
    np.testing.assert_allclose(result["probability"], expected_probabilities, atol=1e-6)
    expected_losses = [abs(expected_extreme - distribution.mean()) for distribution in distributions]
    np.testing.assert_allclose(
        result["expected_loss"],
        expected_losses,
        atol=1e-6 * max(distribution.ppf(0.84) - distribution.median() for distribution in distributions),
    )


def test_best_infinite_mean_gives_nonfinite_expected_loss():
    spec = (
        "prior a ~ InverseGamma(0.8, 1)\nprior b ~ Gamma(2, rate=1)\nquery q = best([a, b])\nquery r = best([a, a + b])"
    )
    report = bayesspec.run(spec)
    assert not np.isfinite([*report["q"]["expected_loss"], *report["r"]["expected_loss"]]).any()
