"""A generated spec, and its serialization to each input format."""

import itertools
import json
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Likelihood:
    name: str
    spec: str
    condition: str | None = None

    @property
    def text(self):
        return f"{self.spec} if {self.condition}" if self.condition else self.spec


@dataclass(frozen=True)
class Case:
    data: dict[str, np.ndarray]
    priors: dict[str, str]
    """By declaration, such as `p` or `p[g]`."""
    likelihoods: list[Likelihood]
    method: str
    """The least exact method that the contract allows for a posterior."""
    constants: dict[str, float] = field(default_factory=dict)
    linear: tuple[str, ...] = ()
    """The unknowns that the oracle integrates out by dense linear algebra."""
    derived: tuple[str, ...] = ()
    """Expressions of the unknowns to ask about."""
    collapsed: Case | None = None
    """The same model with its levels integrated out by a textbook formula, which the oracle takes in its place."""
    conditionals: dict[str, str] = field(default_factory=dict)
    """In a collapsed model, the distribution of a level given the unknowns that are left."""

    @property
    def size(self):
        return len(next(iter(self.data.values())))

    def list_scalars(self, declaration):
        """For each level of an unknown: its text, such as `p["a"]`, and its labels by column."""
        name, _, index = declaration.rstrip("]").partition("[")
        if not index:
            return {name: {}}
        columns = index.split(", ")
        levels = sorted(set(zip(*(self.data[column].tolist() for column in columns), strict=True)))
        return {f"{name}{json.dumps(level)}": dict(zip(columns, level, strict=True)) for level in levels}


def build_statements(case, queries, data=None):
    """The spec as `.bayes` statements. `data` stands in place of the inline lists."""
    inline = [f"data {name} = {json.dumps(column.tolist())}" for name, column in case.data.items()]
    return [
        *(inline if data is None else data),
        *(f"define {name} = {value!r}" for name, value in case.constants.items()),
        *(f"prior {name} ~ {spec}" for name, spec in case.priors.items()),
        *(f"likelihood {likelihood.name} ~ {likelihood.text}" for likelihood in case.likelihoods),
        *(f"query {name} = {text}" for name, text in queries.items()),
    ]


def format_bayes(case, queries, data=None):
    return "\n".join(build_statements(case, queries, data)) + "\n"


def format_yaml(case, queries):
    ordered = sorted(case.likelihoods, key=lambda likelihood: likelihood.name)
    likelihoods = {
        name: [likelihood.text for likelihood in group]
        for name, group in itertools.groupby(ordered, lambda likelihood: likelihood.name)
    }
    sections = {
        "data": {name: column.tolist() for name, column in case.data.items()},
        "define": case.constants,
        "prior": case.priors,
        "likelihood": likelihoods,
        "queries": queries,
    }
    return "".join(
        f"{title}:\n" + "".join(f"  {key}: {json.dumps(value)}\n" for key, value in items.items())
        for title, items in sections.items()
        if items
    )


def format_csv(data):
    rows = zip(*(column.tolist() for column in data.values()), strict=True)
    return "".join(",".join(map(str, row)) + "\n" for row in [data, *rows])
