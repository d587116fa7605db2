"""Compare the results of bayesspec for a case with the reference posterior."""

from collections import Counter

import numpy as np
from oracle.case import format_bayes
from oracle.grid import UnresolvedError
from oracle.reference_distributions import find_identifiers
from oracle.reference_integration import NodeValues, ReferencePosterior, SingularSystemError

import bayesspec

METHODS = ("exact", "quadrature", "sampling")
# The contract's accuracy, in posterior sds or as a probability. Sampling is given five standard errors.
ACCURACY = {"exact": 1e-9, "quadrature": 1e-6, "sampling": 0.05}
ORACLE_ERROR = 2e-9
QUANTILES = {"lower": 0.025, "median": 0.5, "upper": 0.975}


def list_subjects(case):
    """List the expressions to query: the first level of each variable, and `case.derived`."""
    return [*(next(iter(case.list_scalars(declaration))) for declaration in case.priors), *case.derived]


def get_prediction_row(case):
    """Return the likelihood to predict and its covariates, or None if it is conditional, repeated or collapsed."""
    likelihood = case.likelihoods[0]
    if case.collapsed or sum(other.name == likelihood.name for other in case.likelihoods) > 1 or likelihood.condition:
        return None
    return likelihood, {
        name: case.data[name][0].item() for name in sorted(find_identifiers(likelihood.spec) & case.data.keys())
    }


def choose_density_point(case):
    """Choose where to evaluate the predictive density, which may be infinite at an observation itself."""
    first = case.data[case.likelihoods[0].name][0].item()
    return first if isinstance(first, int) else 1.03 * first


def build_queries(case):
    query_texts = {f"post{i}": f"posterior({text})" for i, text in enumerate(list_subjects(case))}
    if not any(word in spec for spec in case.priors.values() for word in ("Flat", "rate=0)", "Beta(0,")):
        query_texts["evidence"] = "evidence()"
    if prediction_row := get_prediction_row(case):
        likelihood, row = prediction_row
        if likelihood.spec.startswith("Censored") and "c" not in find_identifiers(likelihood.spec.rpartition(",")[0]):
            del row["c"]
        settings = "".join(f", {name}={value!r}".replace("'", '"') for name, value in row.items())
        query_texts["next"] = f"predictive({likelihood.name}{settings})"
        query_texts["next_density"] = f"density({query_texts['next']}, {choose_density_point(case)!r})"
    return query_texts


def to_float(value):
    return np.nan if value is None else float(value)


def build_window_edges(row, fraction):
    """Return the edges of two windows beside the mode and two beside the median, each `fraction` of the interval."""
    width = fraction * (to_float(row["upper"]) - to_float(row["lower"]))
    return np.array([[to_float(row["mode"])], [to_float(row["median"])]]) + width * np.array([-1, 0, 1])


class Comparison:
    """`failures` lists the mismatches, and `counts` the number of values compared."""

    def __init__(self, case):
        self.case = case
        self.queries = build_queries(case)
        self.failures = []
        self.counts = Counter()
        self.report = None

    def run(self):
        try:
            self.report = bayesspec.run(format_bayes(self.case, self.queries))
            self._query_tail_probabilities()
        except bayesspec.NoAnswer as error:
            self.report = None
            cause = error.cause
        try:
            with np.errstate(all="ignore"):
                self.reference = ReferencePosterior(self.case.collapsed or self.case, self._list_breakpoints())
                has_no_posterior = self.reference.log_evidence == -np.inf or (
                    not self.reference.proper and self.reference.truncated_mass > 1e-3
                )
                if not has_no_posterior and self.reference.truncated_mass > 1e-7:
                    raise UnresolvedError("mass lies beyond the grid")
        except SingularSystemError:
            has_no_posterior = True
        if has_no_posterior:
            self.counts["due refusals"] += 1
            self.failures += ["answered, though there is no posterior"] if self.report else []
        elif not self.report:
            self.failures.append(f"refused: {cause}")
        else:
            with np.errstate(all="ignore"):
                self._compare_results()
                if self.failures:
                    self.failures = []
                    self.counts = Counter()
                    self.reference = ReferencePosterior(self.reference.case, self._list_breakpoints(), is_fine=True)
                    self._compare_results()
        return self

    def _query_tail_probabilities(self):
        """Query tail probabilities at thresholds chosen from the first run's quantiles."""
        self.thresholds = {}
        for i, text in enumerate(list_subjects(self.case)[: len(self.case.priors)]):
            row = self.report[f"post{i}"].rows[0]
            self.thresholds[text] = to_float(row["median"]) * 0.3 + to_float(row["upper"]) * 0.7
        query_texts = {f"tail{i}": f"P({text} > {point!r})" for i, (text, point) in enumerate(self.thresholds.items())}
        self.tails = bayesspec.run(format_bayes(self.case, query_texts))

    def _list_breakpoints(self):
        if not self.report:
            return {}
        rows = {text: self.report[f"post{i}"].rows[0] for i, text in enumerate(self.thresholds)}
        return {
            text: [
                self.thresholds[text],
                *(to_float(row[column]) for column in QUANTILES),
                *build_window_edges(row, 0.01).ravel(),
            ]
            for text, row in rows.items()
        }

    def _compare_results(self):
        report = self.report
        reference = self.reference
        for i, text in enumerate(list_subjects(self.case)):
            marginal = reference.posterior(text)
            is_scalar = text in self.thresholds
            self._check_summary(
                report[f"post{i}"], marginal, is_scalar or not isinstance(marginal.conditional, NodeValues)
            )
            if is_scalar:
                self._check_method(report[f"post{i}"], self.case.method)
                self._check_value_and_error(
                    self.tails[f"tail{i}"], "value", 1 - marginal.cdf(self.thresholds[text]), 1.0
                )
        if "evidence" in self.queries:
            self._check_method(report["evidence"], self.case.method)
            self._check_value_and_error(report["evidence"], "log_evidence", reference.log_evidence, 1.0)
        if prediction_row := get_prediction_row(self.case):
            likelihood, row = prediction_row
            marginal = reference.predictive(likelihood, row)
            # The grid has no edges where a uniform's or a Laplace's predictive has a kink.
            self._check_summary(
                report["next"], marginal, "Uniform" not in likelihood.spec and "Laplace" not in likelihood.spec
            )
            if "Uniform" not in likelihood.spec:
                density = marginal.density(choose_density_point(self.case))
                self._check_value_and_error(
                    report["next_density"], "value", density, 1.0 if marginal.conditional.discrete else 10 * density
                )

    def _check_method(self, result, expected_method):
        if METHODS.index(result.method) > METHODS.index(expected_method):
            self.failures.append(f"method: {result.query} is by {result.method}, not {expected_method}")

    def _compute_oracle_tolerance(self, expected, scale):
        return (ORACLE_ERROR + 10 * self.reference.truncated_mass) * scale + 1e-9 * abs(expected)

    def _check_value(self, result, column, expected, scale):
        actual = to_float(result.rows[0][column])
        if np.isnan(expected):
            return False
        if actual == np.inf and result.query.startswith("predictive") and "LogNormal" in self.case.likelihoods[0].spec:
            return False  # A log-t has no moments, but its integrand rises again only where the weights underflow.
        if np.isnan(actual) and any(warning.code == "heavy_tail" for warning in self.report.warnings):
            # The moment exists but was not reported. That is counted, and is not a failure.
            self.counts["omitted moments"] += 1
            return False
        self.counts[result.method] += 1
        if abs(actual - expected) <= ACCURACY[result.method] * scale + self._compute_oracle_tolerance(expected, scale):
            return True
        self.failures.append(
            f"wrong: {column} of {result.query} ({result.method}) is {actual!r}, not {float(expected)!r}"
        )
        return False

    def _check_value_and_error(self, result, column, expected, scale):
        """Check a value, and that it lies within its reported error: five standard errors for sampling."""
        if self._check_value(result, column, expected, scale) and result.method != "exact":
            row = result.rows[0]
            actual_error = abs(row[column] - expected)
            error = to_float(row["error"])
            if not actual_error <= error * (5 if result.method == "sampling" else 1) + self._compute_oracle_tolerance(
                expected, scale
            ):
                self.failures.append(f"error: {result.query} is off by {actual_error:.2g}, and reports {error:.2g}")

    def _check_summary(self, result, marginal, has_quantiles):
        row = result.rows[0]
        mean, sd = marginal.moments()
        scale = sd if sd > 0 else (to_float(row["upper"]) - to_float(row["lower"])) / 4
        self._check_value_and_error(result, "mean", mean, scale)
        self._check_value(result, "sd", sd, scale)
        self._check_mode(result, marginal, has_quantiles)
        accuracy = 3 * ACCURACY[result.method] + self._compute_oracle_tolerance(0.0, 1.0)
        for column, p in QUANTILES.items() if has_quantiles else ():
            # A quantile is right if the CDF passes p there, within the tolerance along either axis.
            point = to_float(row[column])
            step = 1e-9 * abs(point) + (
                0.0 if isinstance(marginal.conditional, NodeValues) else ACCURACY[result.method] * scale
            )
            below = marginal.cdf(point - step - 1e-300)
            above = marginal.cdf(point + step)
            self.counts[result.method] += 1
            if not below - accuracy <= p <= above + accuracy:
                self.failures.append(
                    f"wrong: {column} of {result.query} ({result.method}) is {point!r}, where F is {above}"
                )

    def _check_mode(self, result, marginal, is_accurate):
        """No less mass lies beside the mode than beside the median, unless the mode is an atom, a pole or a spike."""
        row = result.rows[0]
        edges = build_window_edges(row, 0.01 if is_accurate else 0.1)
        if not np.isfinite(edges).all() or result.method == "sampling":
            return
        if marginal.conditional.discrete and not np.any(edges[:, 1] % 1):
            edges = edges[:, 1:2] + np.array([-0.5, 0.5])
        at_mode, at_median = (np.diff([marginal.cdf(x) for x in window_edges]) for window_edges in edges)
        self.counts["modes"] += 1
        if at_mode.max() < at_median.min() * (0.95 if is_accurate else 0.5):
            self.failures.append(
                f"wrong: mode of {result.query} is {row['mode']!r}, with {at_mode} beside, not {at_median}"
            )
