"""`check_family` passes every registered family, and names what is wrong with a wrong one."""

import numpy as np
import pytest
from inference.conjugate.examples import REGISTRY

from bayesspec import distributions as d
from bayesspec.inference.conjugate.beta_dirichlet import BetaGeometric, DirichletMultinomial
from bayesspec.inference.conjugate.gamma import GammaExponential, GammaPoisson
from bayesspec.inference.conjugate.normal import NormalNormal
from bayesspec.inference.conjugate.support_bounds import BetaBinomialHypergeometric, ParetoUniform
from bayesspec.plugin import total
from bayesspec.testing import FamilyError, check_family

HYPERGEOMETRIC_ARGUMENTS = {"prior": d.BetaBinomial(30, 2.5, 1.5), "known": {"population": 30, "draws": 8}}
ARGUMENTS = {"Pareto-uniform": {"known": {"lower": 0}}, "beta-binomial-hypergeometric": HYPERGEOMETRIC_ARGUMENTS}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", REGISTRY.families)
def test_registered_family_passes(name, seed):
    check_family(REGISTRY.families[name], **ARGUMENTS.get(name, {}), seed=seed, tolerance=1e-9)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        (BetaGeometric, {"prior": d.Beta(0.5, 0.5), "data": [3, 0, 7]}),
        (GammaPoisson, {"prior": d.Gamma(0.5, 0.01), "data": [0, 0, 0]}),
        (GammaPoisson, {"data": [1000, 1100, 950]}),
        (NormalNormal, {"prior": d.Normal(0, 1), "known": {"var": 1e-4}, "data": [30.0, 30.1]}),
        (DirichletMultinomial, {"prior": d.Dirichlet([0.5, 2]), "known": {"n": 5}}),
    ],
)
def test_correct_family_with_extreme_arguments_passes(family, arguments):
    check_family(family, **arguments)


class CountsTwice(GammaPoisson):
    def update(self, prior, s):
        return d.Gamma(prior.values["shape"] + 2 * s.count, prior.rate + s.exposure)


class OmitsFactorial(GammaPoisson):
    def log_base_measure(self, row):
        return 0.0


class PlugInPredictive(GammaPoisson):
    def predictive(self, posterior, row):
        return d.Poisson(posterior.mean() * row.factor)


class PredictiveOmitsFactor(GammaPoisson):
    def predictive(self, posterior, row):
        return self.build_compound_distribution(*posterior.values.values(), row)


class IgnoresCensoring(GammaExponential):
    def get_count_and_exposure(self, row):
        return 1.0, row.y


class WrongEvidence(GammaPoisson):
    def log_evidence(self, prior, s):
        return super().log_evidence(prior, s) + 1e-5 * s.count


class IgnoresPrior(GammaPoisson):
    def update(self, prior, s):
        return d.Gamma(s.count + 1, s.exposure + 1)


class PoolsLevels(GammaPoisson):
    def update(self, prior, s):
        return d.Gamma(prior.values["shape"] + s.count.sum(), prior.rate + s.exposure.sum())


class DividesByZero(NormalNormal):
    def update(self, prior, s):
        return super().update(prior, s).map(lambda array: array * s.precision / s.precision)


class WrongFlat(GammaPoisson):
    def flat(self):
        return d.Gamma(0.0, 0.0)


class WrongEstimate(GammaPoisson):
    def estimate(self, s):
        return (s.count + 1) / s.exposure


class MisspelledStatistic(GammaPoisson):
    def log_likelihood(self, theta, s):
        return s.cuont


class IgnoresPriorScale(ParetoUniform):
    def update(self, prior, s):
        return d.Pareto(prior.values["shape"] + s.n, np.where(s.n > 0, s.largest, prior.scale))


class OmitsShift(BetaBinomialHypergeometric):
    def update(self, prior, s):
        return super().update(prior, s).base


class CountsOnlyFirstCategory(DirichletMultinomial):
    def statistics(self, row):
        return {"counts": [total(next(iter(row.y))) for _ in row.y]}


def collect_failures(family, **arguments):
    with pytest.raises(FamilyError) as raised:
        check_family(family, **arguments)
    return raised.value.failures


@pytest.mark.parametrize(
    ("family", "checks"),
    [
        (CountsTwice, {"posterior", "predictive", "flat prior"}),
        (OmitsFactorial, {"likelihood", "evidence"}),
        (PlugInPredictive, {"predictive"}),
        (PredictiveOmitsFactor, {"predictive"}),
        (IgnoresCensoring, {"likelihood", "posterior", "evidence", "flat prior", "estimate"}),
        (WrongEvidence, {"evidence"}),
        (IgnoresPrior, {"posterior", "predictive", "batches", "no data", "flat prior"}),
        (PoolsLevels, {"levels"}),
        (DividesByZero, {"no data"}),
        (WrongFlat, {"flat prior"}),
        (WrongEstimate, {"estimate"}),
        (MisspelledStatistic, {"likelihood"}),
    ],
)
def test_incorrect_family_fails_expected_checks(family, checks):
    assert collect_failures(family).keys() == checks


def test_incorrect_bounded_discrete_and_simplex_updates_fail():
    assert "posterior" in collect_failures(IgnoresPriorScale, known={"lower": 0}, data=[0.2, 0.5, 0.4])
    assert "posterior" in collect_failures(OmitsShift, **HYPERGEOMETRIC_ARGUMENTS)
    assert "posterior" in collect_failures(CountsOnlyFirstCategory)


def test_failure_message_includes_values_and_rows():
    number = r"-?[\d.]+"
    expected = rf"predictive: .* after 0 rows at 2 is {number}, but integration gives {number}\n.*were \[2, 0, 5\]"
    with pytest.raises(FamilyError, match=expected):
        check_family(PlugInPredictive, data=[2, 0, 5])
    assert "AttributeError in `log_likelihood`" in collect_failures(MisspelledStatistic)["likelihood"]


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        (GammaPoisson, {"prior": d.Beta(1, 1)}, "one proper Gamma"),
        (GammaPoisson, {"prior": d.Gamma(0, 0)}, "one proper Gamma"),
        (GammaPoisson, {"known": {"rate": 2}}, "`known` takes"),
        (GammaPoisson, {"data": [-1]}, "impossible"),
        (GammaPoisson, {"data": []}, "at least one row"),
        (ParetoUniform, {}, "lower end"),
        (BetaBinomialHypergeometric, {**HYPERGEOMETRIC_ARGUMENTS, "data": [1, 2]}, "exactly one"),
        (DirichletMultinomial, {"prior": d.Dirichlet(np.ones(9))}, "up to 4 shares"),
    ],
)
def test_unsuitable_arguments_raise_value_error(family, arguments, message):
    with pytest.raises(ValueError, match=message):
        check_family(family, **arguments)
