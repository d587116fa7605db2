"""Draws of a distribution that has only a log density, against SciPy's closed forms."""

import numpy as np
import pytest
from scipy import stats

import bayesspec.distributions as D
from bayesspec.distributions.generic import inverse_cdf_sampling

pytestmark = pytest.mark.filterwarnings("error")


def build_density_only_class(oracle):
    class DensityOnly(D.Distribution):
        parameters = (D.Parameter("a", D.POSITIVE),)

        def support(self):
            return oracle(self.a).support()

        def log_density(self, x):
            return oracle(self.a).logpdf(x)

    return DensityOnly


ORACLES = {
    "positive": lambda a: stats.gamma(a, scale=1e-6),
    "negative": lambda a: stats.weibull_max(a),
    "bounded": lambda a: stats.beta(a, 3, loc=-2, scale=5),
    "moving": lambda a: stats.norm(1e4 + 10 * a, 0.5),
    "heavy": lambda a: stats.t(a),
    "kinked": lambda a: stats.laplace(a),
}


@pytest.mark.parametrize("oracle", ORACLES.values(), ids=ORACLES)
def test_tabulated_quantiles_center_and_tails_match_scipy(oracle):
    a = np.geomspace(0.7, 20, 12)
    p = np.array([1e-4, 0.01, 0.3, 0.5, 0.9, 0.999, 1 - 1e-4])[:, None]
    errors = np.abs(
        oracle(a).cdf(inverse_cdf_sampling.compute_tabulated_quantiles(build_density_only_class(oracle)(a), p)) - p
    )
    assert np.all(errors < np.minimum(3e-5, 0.01 * np.minimum(p, 1 - p)))


def test_draw_batch_follows_each_element_with_nan_for_invalid():
    a = np.array([2.0, 5.0, np.nan])
    x = build_density_only_class(stats.gamma)(a).draw(np.random.default_rng(0), (300, 3))
    assert np.isnan(x[:, 2]).all()
    assert stats.kstest(stats.gamma(a[:2]).cdf(x[:, :2]).ravel(), "uniform").pvalue > 0.01
