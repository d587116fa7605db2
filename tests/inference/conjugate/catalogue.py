"""The tables of docs/families.md, found by running each family's example. Run this file to rewrite them."""

import re
import sys
from pathlib import Path

import numpy as np

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))

from inference.conjugate.examples import BUILT_INS, FAMILIES, JOINT, MATRICES, build_table, format_inline_data

import bayesspec

PAGE = Path(__file__).parents[3] / "docs" / "families.md"
_SUMMARIES = (("sum",), ("max",), ("mean", "sd"))
_SETTINGS = {"base": 0, "n": 30, "w": 1.5, "z": 0.7}


def get_observations(example):
    """The rows of `y`: several, or one for a family that takes only one."""
    rows = np.transpose([build_table()[name] for name in re.findall(r"\w+", example.y)]).astype(float)
    if "Multinomial" in example.likelihood:
        rows[:, -1] += 30 - rows.sum(axis=1)
    rows = rows if example.y.startswith("[") else rows[:, 0]
    return rows[: 1 if "[id]" in example.likelihood else 6]


def run_query(example, data, query):
    """One query, with no levels, and constants in place of the other columns."""
    model = [re.sub(r"\[(g|id)\]", "", line) for line in example.build_model_statements()]
    settings = [f"define {name} = {value}" for name, value in {**_SETTINGS, "k": 30}.items()]
    return bayesspec.run("\n".join([data, *settings, *model, f"query q = {query}"]))["q"]


def format_list_data(rows):
    return format_inline_data({"y": rows})[0]


def format_summary_data(rows, statistic_names):
    statistics = {"sum": rows.sum(), "max": rows.max(), "mean": rows.mean(), "sd": rows.std(ddof=min(len(rows) - 1, 1))}
    arguments = ", ".join(f"{name}={float(statistics[name])!r}" for name in statistic_names)
    return f"data y = summary(n={len(rows)}, {arguments})"


def find_minimal_summary(example, query):
    """The fewest figures of a summary from which the query is answered."""
    rows = get_observations(example)
    for statistic_names in _SUMMARIES if rows.ndim == 1 else ():
        try:
            run_query(example, format_summary_data(rows, statistic_names), query)
        except bayesspec.SpecError:
            continue
        return statistic_names
    return None


def _describe_result(example, query):
    result = run_query(example, format_list_data(get_observations(example)), query)
    row = result.rows[0]
    name = f"`{row['distribution']}`" if row["distribution"] else "no name"
    return name + (" entries" if row["group"] else "") + ("" if result.method == "exact" else f", by {result.method}")


def _describe_posterior(example, variable):
    return (
        _describe_result(example, f"{variable}[1, 1]") + " diagonal"
        if variable in MATRICES
        else _describe_result(example, variable)
    )


def _describe_summary(example):
    posterior = find_minimal_summary(example, f"mean({example.variable_names[-1]})")
    if not posterior:
        return "-"
    evidence = example.proper and find_minimal_summary(example, "evidence()")
    suffix = (
        "" if evidence == posterior else f"; evidence needs `{', '.join(evidence)}`" if evidence else "; no evidence"
    )
    return f"`{', '.join(posterior)}`{suffix}"


def _format_table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def build_family_table():
    rows = []
    for name, family in BUILT_INS.items():
        example = FAMILIES[name]
        notes = ", censored too" if family.censoring else "" if family.closed else ", one row"
        model = [name, f"`{family.prior.__name__}`", f"`{family.format_likelihood()}`{notes}"]
        rows.append(
            [
                *model,
                _describe_posterior(example, "t"),
                _describe_result(example, "predictive(y)"),
                _describe_summary(example),
            ]
        )
    return _format_table(["family", "prior on `t`", "likelihood", "posterior", "predictive", "summary"], rows)


def build_joint_table():
    rows = []
    for name, example in JOINT.items():
        model = "<br>".join(f"`{line}`" for line in [*example.priors, f"y ~ {example.likelihood}"])
        posteriors = "<br>".join(
            f"`{variable}`: {_describe_posterior(example, variable)}" for variable in example.variable_names
        )
        rows.append([name, model.replace("base", "0"), posteriors, _describe_result(example, "predictive(y)")])
    return _format_table(["form", "example", "posterior", "predictive"], rows)


def regenerate_tables(page):
    for name, text in (("one unknown", build_family_table()), ("joint", build_joint_table())):
        start = f"<!-- generated: {name} -->"
        end = "<!-- end -->"
        before, rest = page.split(start)
        page = f"{before}{start}\n\n{text}\n\n{rest[rest.index(end) :]}"
    return page


if __name__ == "__main__":
    PAGE.write_text(regenerate_tables(PAGE.read_text("utf-8")), "utf-8")
