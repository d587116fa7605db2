"""Check a conjugate family's formulas against numerical integration of prior * likelihood."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from bayesspec.distributions import Distribution
from bayesspec.inference.conjugate import Family
from bayesspec.inference.conjugate.update import compute_conjugate_update
from bayesspec.inference.conjugate.verification.family_fixture import FamilyFixture, build_family_fixture
from bayesspec.inference.conjugate.verification.reference_rules import build_reference_rule
from bayesspec.numerics.array_types import FloatArray

_TEST_POINT_PROBABILITIES = (0.5, 0.2, 0.8, 0.001, 0.999)  # Center first, since only the first mismatch is reported.
_TEST_LEVEL_COUNT = 3  # Gives each level two of the six default rows.
# An estimate on the boundary of the likelihood's support can round to the outside, so try its neighbors too.
_ESTIMATE_PERTURBATION_FACTORS = (1, 1 - 1e-14, 1 + 1e-14)


class FamilyError(AssertionError):
    """A family disagrees with numerical integration. `failures` maps each failed check's name to a description."""

    def __init__(self, name: str, failures: Mapping[str, str], setting: str) -> None:
        """Build the message from the family's `name`, its `failures`, and `setting`: the prior and rows as text."""
        lines = (f"  {check_name}: {failure}" for check_name, failure in failures.items())
        super().__init__("\n".join([f"the {name} family is wrong", *lines, setting]))
        self.failures = dict(failures)


@dataclass(frozen=True)
class CheckComparison:
    """Values from a family and the reference values that they must equal, with a description of each for messages."""

    description: str
    actual: ArrayLike
    reference_description: str
    expected: ArrayLike
    points: FloatArray | None = None
    """Where each value was evaluated, along axis 0."""

    def describe_mismatch(self, tolerance: float) -> str | None:
        """Describe the first value that is NaN or has an absolute error above `tolerance`, or return None."""
        actual, expected = np.broadcast_arrays(np.ravel(self.actual), np.ravel(self.expected))
        mismatch_indices = np.flatnonzero(~np.isclose(actual, expected, rtol=0, atol=tolerance))
        if not len(mismatch_indices):
            return None
        index = mismatch_indices[0]
        location = "" if self.points is None else f" at {_format_values(self.points[index])}"
        return (
            f"{self.description}{location} is {actual[index]:.9g}, "
            f"but {self.reference_description} gives {expected[index]:.9g}"
        )


def _format_values(values: ArrayLike) -> str:
    """Format the scalar or array `values` on one line, with six significant digits."""
    text = np.array2string(np.asarray(values), separator=", ", formatter={"all": "{:.6g}".format})
    return text.replace("\n", "")


class ReferencePosterior:
    """The posterior of a fixture by numerical integration: `nodes`, normalized `weights` and `log_evidence`."""

    def __init__(self, fixture: FamilyFixture) -> None:
        """Integrate prior * likelihood for `fixture`. The family's posterior serves only to position the nodes."""
        self.fixture = fixture
        self.nodes, log_weights = build_reference_rule(fixture.prior, [_compute_family_posterior(fixture)])
        log_masses = self._compute_log_joint(self.nodes) + log_weights
        # A node can round onto a bound of the support at which the density is infinite.
        log_masses = np.where(log_masses < np.inf, log_masses, -np.inf)
        self.log_evidence = logsumexp(log_masses)
        self.weights = np.exp(log_masses - self.log_evidence)

    def _compute_log_joint(self, theta: FloatArray) -> FloatArray:
        """Return the log prior plus the log likelihood at each value along axis 0 of `theta`."""
        return self.fixture.prior.log_density(theta) + self.fixture.compute_log_likelihood(theta)

    def log_density(self, theta: FloatArray) -> FloatArray:
        """Return the normalized log posterior density at each value along axis 0 of `theta`."""
        return self._compute_log_joint(theta) - self.log_evidence

    @cached_property
    def test_points(self) -> FloatArray:
        """The nodes at the cumulative weights `_TEST_POINT_PROBABILITIES`, which cover the center and both tails."""
        return self.nodes[np.searchsorted(np.cumsum(self.weights), _TEST_POINT_PROBABILITIES)]


def _compute_family_posterior(fixture: FamilyFixture, prior: Distribution | None = None) -> Distribution:
    """Apply `Family.update` to the rows of `fixture`, starting from `prior` or by default the fixture's prior."""
    return fixture.family.update(prior or fixture.prior, fixture.compute_statistics())


def _compute_generic_update(fixture: FamilyFixture, level_count: int = 1) -> tuple[Distribution, FloatArray]:
    """Return the posterior and log evidence, without constants, of `fixture` split into `level_count` levels."""
    return compute_conjugate_update(fixture.prior, [(fixture.family, fixture.compute_statistics(level_count))])


def _evaluate_log_densities(distribution: Distribution, points: FloatArray) -> FloatArray:
    """Evaluate the log density of every level of `distribution` at `points`: ``(point_count, level_count)``."""
    return distribution.log_density(points[:, None])


def _check_likelihood(fixture: FamilyFixture, reference: ReferencePosterior) -> Iterator[CheckComparison]:
    """Compare `log_likelihood` plus `constant` with the row densities of `fixture`, at the points of `reference`."""
    points = reference.test_points
    log_likelihood = fixture.family.log_likelihood(points[:, None], fixture.compute_statistics())
    actual = log_likelihood + fixture.compute_log_constant()
    expected = fixture.compute_log_likelihood(points)
    reference_description = f"the log density of the rows under {fixture.family.likelihood.__name__}"
    yield CheckComparison("`log_likelihood` plus `constant`", actual, reference_description, expected, points)


def _check_posterior(fixture: FamilyFixture, reference: ReferencePosterior) -> Iterator[CheckComparison]:
    """Compare the log density of `update` on `fixture`, and its CDF and SF at the median, with `reference`."""
    posterior = _compute_family_posterior(fixture)
    points = reference.test_points
    actual = _evaluate_log_densities(posterior, points)
    yield CheckComparison("the log density of `update`", actual, "integration", reference.log_density(points), points)
    if not posterior.rank:
        # The posterior's median is a knot of the rule, so the nodes below it cover complete panels.
        median = posterior.quantile(0.5).ravel()
        expected_cdf = reference.weights[reference.nodes <= median].sum()
        yield CheckComparison("its `cdf`", posterior.cdf(median), "integration", expected_cdf, median)
        yield CheckComparison("its `sf`", posterior.sf(median), "integration", 1 - expected_cdf, median)


def _check_evidence(fixture: FamilyFixture, reference: ReferencePosterior) -> Iterator[CheckComparison]:
    """Compare the closed-form log evidence of `fixture`, including constants, with that of `reference`."""
    _, log_evidence = _compute_generic_update(fixture)
    actual = log_evidence + fixture.compute_log_constant()
    yield CheckComparison("the log evidence", actual, "integration", reference.log_evidence)


def _check_predictive(fixture: FamilyFixture, reference: ReferencePosterior) -> Iterator[CheckComparison]:
    """Compare `predictive` for the first, middle and last row of `fixture` with a ratio of integrated evidences.

    The ratio is of the rows up to and including that row to the rows before it. `reference` is unused.
    """
    fixture = fixture.remove_censoring()
    for row_index in sorted({0, len(fixture) // 2, len(fixture) - 1}):
        earlier_rows = fixture.select_rows(slice(row_index))
        new_row = fixture.select_rows([row_index])
        posterior = _compute_family_posterior(earlier_rows) if row_index else fixture.prior
        predictive = fixture.family.predictive(posterior, new_row.build_row())
        if predictive is None:
            continue
        log_evidence_after = ReferencePosterior(fixture.select_rows(slice(row_index + 1))).log_evidence
        log_evidence_before = ReferencePosterior(earlier_rows).log_evidence if row_index else 0
        expected = log_evidence_after - log_evidence_before
        y = new_row.get_observations()
        description = f"the log density of `predictive` after {row_index} rows"
        yield CheckComparison(description, predictive.log_density(y), "integration", expected, y)


def _check_batched_updates(fixture: FamilyFixture, reference: ReferencePosterior) -> Iterator[CheckComparison]:
    """Compare successive updates on the two halves of `fixture` with one update, at the points of `reference`."""
    if not fixture.family.closed or len(fixture) <= 1:
        return
    split_index = len(fixture) // 2
    points = reference.test_points
    first_posterior = _compute_family_posterior(fixture.select_rows(slice(split_index)))
    second_posterior = _compute_family_posterior(fixture.select_rows(slice(split_index, None)), first_posterior)
    expected = _evaluate_log_densities(_compute_family_posterior(fixture), points)
    actual = _evaluate_log_densities(second_posterior, points)
    yield CheckComparison("the log density after two batches", actual, "one pass", expected, points)


def _check_empty_data(fixture: FamilyFixture, reference: ReferencePosterior) -> Iterator[CheckComparison]:
    """Check that zero rows leave the prior of `fixture` unchanged at the points of `reference`, with evidence 1."""
    empty_fixture = fixture.select_rows(slice(0))
    points = reference.test_points
    actual = _evaluate_log_densities(_compute_family_posterior(empty_fixture), points)
    expected = fixture.prior.log_density(points)
    yield CheckComparison("the log density of `update` with no rows", actual, "the prior", expected, points)
    _, log_evidence = _compute_generic_update(empty_fixture)
    yield CheckComparison("the log evidence of no rows", log_evidence, "the prior", 0.0)


def _check_level_broadcasting(fixture: FamilyFixture, reference: ReferencePosterior) -> Iterator[CheckComparison]:
    """Compare one vectorized update of several levels of `fixture` with an update of each level separately.

    ``theta[site]`` and ``by`` rely on this. Densities are compared at the points of `reference`.
    """
    points = reference.test_points
    posterior, log_evidence = _compute_generic_update(fixture, _TEST_LEVEL_COUNT)
    level_fixtures = [fixture.select_rows(slice(level, None, _TEST_LEVEL_COUNT)) for level in range(_TEST_LEVEL_COUNT)]
    level_posteriors, level_log_evidences = zip(*map(_compute_generic_update, level_fixtures), strict=True)
    expected = np.hstack([_evaluate_log_densities(level_posterior, points) for level_posterior in level_posteriors])
    actual = _evaluate_log_densities(posterior, points)
    yield CheckComparison("a log density among several levels", actual, "that level alone", expected)
    expected = np.hstack(level_log_evidences)
    yield CheckComparison("a log evidence among several levels", log_evidence, "that level alone", expected)


def _check_flat_prior(fixture: FamilyFixture, reference: ReferencePosterior) -> Iterator[CheckComparison]:
    """Check that under `flat`, posterior / likelihood for `fixture` is the same at all points of `reference`."""
    flat_prior = fixture.family.flat()
    if flat_prior is None:
        return
    points = reference.test_points
    posterior = _compute_family_posterior(fixture, flat_prior)
    log_ratios = _evaluate_log_densities(posterior, points).ravel() - fixture.compute_log_likelihood(points)
    description = "log(posterior / likelihood) under `flat`"
    yield CheckComparison(description, log_ratios, "another point", log_ratios[0], points)


def _check_estimate(fixture: FamilyFixture, reference: ReferencePosterior) -> Iterator[CheckComparison]:
    """Check that no node of `reference` has a higher likelihood for `fixture` than the family's `estimate`."""
    estimate = fixture.family.estimate(fixture.compute_statistics())
    if estimate is None or not np.isfinite(estimate).all():
        return
    point = np.reshape(estimate, (1, *reference.nodes.shape[1:]))
    actual = max(fixture.compute_log_likelihood(point * factor).item() for factor in _ESTIMATE_PERTURBATION_FACTORS)
    max_at_nodes = np.nanmax(fixture.compute_log_likelihood(reference.nodes))
    expected = np.fmax(actual, max_at_nodes)
    yield CheckComparison("the log likelihood of `estimate`", actual, "a better value", expected, point)


_CHECKS: dict[str, Callable[[FamilyFixture, ReferencePosterior], Iterator[CheckComparison]]] = {
    "likelihood": _check_likelihood,
    "posterior": _check_posterior,
    "evidence": _check_evidence,
    "predictive": _check_predictive,
    "batches": _check_batched_updates,
    "no data": _check_empty_data,
    "levels": _check_level_broadcasting,
    "flat prior": _check_flat_prior,
    "estimate": _check_estimate,
}


def _run_checks(fixture: FamilyFixture, tolerance: float) -> Iterator[tuple[str, str]]:
    """Yield the name and first failure of each check on `fixture` that exceeds `tolerance` or raises an exception."""
    reference = ReferencePosterior(fixture)
    if not np.isfinite(reference.log_evidence):
        raise ValueError("these rows are impossible under this prior and likelihood: give other `data`")
    for name, check in _CHECKS.items():
        try:
            mismatches = (comparison.describe_mismatch(tolerance) for comparison in check(fixture, reference))
            failure = next(filter(None, mismatches), None)
        except Exception as error:
            origin = traceback.extract_tb(error.__traceback__)[-1]
            failure = f"{type(error).__name__} in `{origin.name}` ({origin.filename}:{origin.lineno}): {error}"
        if failure:
            yield name, failure


def check_family(
    family: Family | type[Family],
    prior: Distribution | None = None,
    known: Mapping[str, ArrayLike] | None = None,
    data: ArrayLike | None = None,
    *,
    seed: int = 0,
    tolerance: float = 1e-7,
) -> None:
    """Check a family against numerical integration, or summation, of its prior density times its likelihood.

    The checks cover the likelihood with its constant, the posterior, the evidence, the predictive, two batches against
    one pass, empty data, several levels at once, `flat` and `estimate`. The rows have different factors and offsets,
    and some are censored, if the family declares support for those.

    Parameters
    ----------
    family
        The family, or its class.
    prior
        One proper member of `family.prior`. By default its parameters are arbitrary.
    known
        The likelihood's other parameters, by name. Omitted ones get arbitrary values.
    data
        The observations, shape ``(row_count, *event_shape)``. By default a few are generated from the model.
    seed
        Seed for the generated observations, factors and offsets.
    tolerance
        Largest absolute error allowed in a log density, a log evidence or a probability.

    Raises
    ------
    FamilyError
        A check failed. The message lists each failure, with the actual and the expected value.
    ValueError
        The arguments are unsuitable for the family.
    """
    __tracebackhide__ = True  # pytest then shows the message without this function's source.
    with np.errstate(all="ignore"):
        family_instance = family() if isinstance(family, type) else family
        fixture = build_family_fixture(family_instance, prior, known or {}, data, seed)
        failures = dict(_run_checks(fixture, tolerance))
    if failures:
        prior_text = fixture.prior.format_spec(digits=6)
        rows_text = _format_values(fixture.get_observations())
        setting = f"The prior was {prior_text}, and the rows were {rows_text}."
        raise FamilyError(fixture.family.name, failures, setting)
