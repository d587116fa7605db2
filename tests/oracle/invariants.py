"""Equivalent formulations of a case, which must give the same results."""

from dataclasses import replace

import numpy as np
from oracle.case import build_statements, format_bayes, format_csv, format_yaml
from oracle.compare import ACCURACY, list_subjects, to_float
from oracle.generate import convert_units
from oracle.reference_distributions import find_identifiers

import bayesspec

COLUMNS = ("mean", "sd", "median", "lower", "upper", "value", "log_evidence")


def _extract_rows(report, position=0):
    return {name: (result.method, result.rows[position]) for name, result in report.results.items()}


def _select_rows(case, rows):
    return replace(case, data={name: column[rows] for name, column in case.data.items()})


def permute_rows(case, queries, rng, directory):
    return _extract_rows(bayesspec.run(format_bayes(_select_rows(case, rng.permutation(case.size)), queries)))


def permute_statements(case, queries, rng, directory):
    return _extract_rows(bayesspec.run("\n".join(rng.permutation(build_statements(case, queries)))))


def run_as_yaml(case, queries, rng, directory):
    (directory / "spec.yaml").write_text(format_yaml(case, queries))
    return _extract_rows(bayesspec.run(directory / "spec.yaml"))


def run_from_csv(case, queries, rng, directory):
    (directory / "rows.csv").write_text(format_csv(case.data))
    (directory / "spec.bayes").write_text(format_bayes(case, queries, ['data "rows.csv"']))
    return _extract_rows(bayesspec.run(directory / "spec.bayes"))


def run_as_group(case, queries, rng, directory):
    """The case as the first of two groups, whose rows are mixed. The other has them all, and some twice."""
    if "k" in case.priors and case.method == "exact":
        return None  # The families of whole numbers take one row, and the other group would have three.
    rows = np.concatenate([np.arange(case.size), np.arange(case.size), rng.integers(0, case.size, 2)])
    data = {**_select_rows(case, rows).data, "site": np.where(np.arange(len(rows)) < case.size, "one", "two")}
    grouped_case = _select_rows(replace(case, data=data), rng.permutation(len(rows)))
    (directory / "rows.csv").write_text(format_csv(grouped_case.data))
    (directory / "spec.bayes").write_text(format_bayes(grouped_case, queries, ['data "rows.csv"', "by site"]))
    return _extract_rows(bayesspec.run(directory / "spec.bayes"))


def run_from_summary(case, queries, rng, directory):
    """Run from a `summary`, or return None unless it is sufficient for the likelihood."""
    prefixes = ("Normal(", "Exponential(", "Bernoulli(", "Poisson(", "Geometric(")
    likelihood = case.likelihoods[0]
    if list(case.data) != ["y"] or not likelihood.spec.startswith(prefixes) or case.size < 2:
        return None
    y = case.data["y"].astype(float)
    summary_arguments = f"n={len(y)}, sum={y.sum().item()!r}, sd={y.std(ddof=1).item()!r}"
    # A Poisson's evidence has each count's factorial in it.
    query_texts = {
        name: text for name, text in queries.items() if name != "evidence" or "Poisson" not in likelihood.spec
    }
    return _extract_rows(bayesspec.run(format_bayes(case, query_texts, [f"data y = summary({summary_arguments})"])))


def rescale_units(case, queries, rng, directory):
    if not case.linear:
        return None
    factor = 10.0 ** int(rng.integers(-8, 9))
    query_texts = {
        f"post{i}": f"posterior({text})"
        for i, text in enumerate(list_subjects(case))
        if find_identifiers(text) & {*case.linear}
    }
    rows = _extract_rows(bayesspec.run(format_bayes(convert_units(case, case.constants["u"] * factor), query_texts)))
    return {
        name: (method, {column: to_float(row[column]) / factor for column in COLUMNS if column in row})
        for name, (method, row) in rows.items()
    }


INVARIANTS = (
    permute_rows,
    permute_statements,
    run_as_yaml,
    run_from_csv,
    run_as_group,
    run_from_summary,
    rescale_units,
)


def iterate_differences(report, restated):
    """Where the rows of a restated case differ from the report's."""
    for name, (method, row) in restated.items():
        result = report[name]
        expected_row = result.rows[0]
        if method != result.method:
            yield f"{result.query} is by {method}, not {result.method}"
        scale = 1.0
        if "upper" in expected_row:
            scale = np.nanmax(
                [
                    to_float(expected_row["upper"]) - to_float(expected_row["lower"]),
                    np.nan_to_num(to_float(expected_row["sd"]), posinf=0),
                ]
            )
        for column in (column for column in COLUMNS if column in expected_row):
            actual = to_float(row[column])
            expected = to_float(expected_row[column])
            if not np.isclose(actual, expected, 2 * ACCURACY[method], 2 * ACCURACY[method] * scale, equal_nan=True):
                yield f"{column} of {result.query} is {actual!r}, not {expected!r}"
