"""The records that a run produces, and that sinks and Python callers read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

InferenceMethod = Literal["exact", "quadrature", "sampling"]


@dataclass(frozen=True)
class ReportWarning:
    """A warning: a `code` from the documented list, and a `message` in which backticks mark names."""

    code: str
    message: str


@dataclass(frozen=True)
class DensityCurves:
    """The densities to plot for one row of a result, or the probabilities if `discrete`.

    `x`, `density`, `prior`, `likelihood` and `plug_in` have shape ``(point_count,)``, with `x` ascending.
    """

    x: np.ndarray
    density: np.ndarray
    discrete: bool = False
    prior: np.ndarray | None = None
    likelihood: np.ndarray | None = None
    """Scaled to integrate to one."""
    plug_in: np.ndarray | None = None
    observed_histogram: tuple[np.ndarray, np.ndarray] | None = None
    """The bin edges and the densities of the data."""
    point_masses: tuple[tuple[float, float], ...] = ()
    """The location and the probability of each point mass, which `density` excludes."""


@dataclass(frozen=True)
class ResultExtras:
    """Callbacks for optional details of a result, which are too slow to compute in advance. Each may return None."""

    compute_curves: Callable[[int], DensityCurves | None] = lambda row_index: None
    """The curves for a row of a distribution, an interval or a `check` (of the replicated statistic)."""
    format_prior: Callable[[int], str | None] = lambda row_index: None
    """The prior for a row of `posterior(variable)`, in spec syntax."""
    compute_unpooled_estimates: Callable[[], np.ndarray | None] = lambda: None
    """Each row's maximum-likelihood estimate from its own data alone, or NaN. Shape ``(row_count,)``."""
    compute_coarse_density: Callable[[int], DensityCurves | None] = lambda row_index: None
    """Like `compute_curves`, with only the density and at fewer points, for a terminal."""


@dataclass(frozen=True)
class ReportTable:
    """The result of one query, stored by column. Every array has shape ``(row_count,)``.

    `keys` are object arrays of text, None where a key does not apply to a row. Numeric `columns` are float arrays,
    NaN where the value does not exist. `distribution`, `parameters` (dicts of JSON values, which may hold inf or NaN),
    `reading`, `procedure` and `passed` are object arrays, None where they do not apply. Unless `method` is exact,
    there is a column `error`. If it is sampling, `effective_draws` is set.
    """

    name: str
    query: str
    query_function: str
    """The query's function, such as `interval` or `P`; `distribution` for a summary, `value` for arithmetic."""
    method: InferenceMethod
    keys: Mapping[str, np.ndarray]
    columns: Mapping[str, np.ndarray]
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Details of the query for sentences and plot labels, under these optional keys:

    - `subject`: the main argument without its form (`y` for `predictive(y)`); under `sensitivity`, the inner query.
    - `form`: posterior, prior, predictive, prior_predictive, plug_in, after or average.
    - `level`, `interval`: the probability and the method of an interval.
    - `first`, `second`: the two hypotheses of a Bayes factor.
    - `inner`, `varied`: under `sensitivity`, the inner query's function, and the varied constants joined by commas.
    - `goal`, `statistic`: the options of those names.
    - `repeat`, `settings`: the number of new observations that are summed, and the column values set for them.
    - `figure`: the single value that a `require` compared.
    """
    effective_draws: float | None = None
    extras: ResultExtras = field(default_factory=ResultExtras, repr=False, compare=False)

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(next(iter(self.columns.values()), ()))

    def get_row(self, row_index: int) -> dict[str, Any]:
        """Return the value of each of `columns` at `row_index`, as a Python object. A missing number is NaN."""
        return {name: column.item(row_index) for name, column in self.columns.items()}

    def get_row_labels(self, row_index: int) -> dict[str, str]:
        """Return the label at `row_index` of each of `keys` that applies to that row."""
        return {name: labels[row_index] for name, labels in self.keys.items() if labels[row_index] is not None}


@dataclass(frozen=True)
class StatementSummary:
    """One statement of a model, such as `rate[variant] ~ Beta(1, 1)`, and its inference method."""

    role: Literal["define", "prior", "likelihood"]
    name: str
    """The name on the left without its index, which `parents` of other statements refer to."""
    text: str
    """The statement in `.bayes` syntax, without its keyword."""
    parents: tuple[str, ...] = ()
    method_description: str = ""
    """For a prior, how the variable's posterior was computed, such as `exact, by the family beta-binomial`."""


@dataclass(frozen=True)
class ModelSummary:
    """The statements and the inference method of one model. `name` is None unless the spec names its models."""

    name: str | None
    statements: tuple[StatementSummary, ...]
    method: InferenceMethod

    def group_variables_by_method(self) -> dict[str, list[str]]:
        """Return the names of the latent variables, grouped by their `method_description`."""
        names_by_method: dict[str, list[str]] = {}
        for statement in self.statements:
            if statement.method_description:
                names_by_method.setdefault(statement.method_description, []).append(statement.name)
        return names_by_method

    def get_parents_by_name(self) -> dict[str, list[str]]:
        """Return, for each name that has a statement, the other names that it directly depends on."""
        parents_by_name: dict[str, list[str]] = {}
        for statement in self.statements:
            parents = parents_by_name.setdefault(statement.name, [])
            parents += [name for name in statement.parents if name != statement.name and name not in parents]
        return parents_by_name

    def get_roles_by_name(self) -> dict[str, str]:
        """Return each name's role: `likelihood` if it is observed, even if also defined; `given` for other data."""
        roles = {parent: "given" for statement in self.statements for parent in statement.parents}
        likelihoods_last = sorted(self.statements, key=lambda statement: statement.role == "likelihood")
        return roles | {statement.name: statement.role for statement in likelihoods_last}


@dataclass(frozen=True)
class RowCount:
    """How many rows of `table` were `read`, `used` by some likelihood factor, and `left_out` by all."""

    table: str
    read: int
    used: int
    left_out: int


@dataclass(frozen=True)
class Provenance:
    """The inputs of a run. `input_paths` are the spec and its data files, without the saved priors."""

    spec_hash: str
    seed: int
    input_paths: tuple[Path, ...] = ()
    saved_prior_paths: tuple[Path, ...] = ()
    prior_texts: tuple[str, ...] = field(default=(), repr=False)
    """The content of each of `saved_prior_paths` when the run read it."""


@dataclass(frozen=True, eq=False, repr=False)
class ReportContent:
    """Everything that the renderers show of a run. `results` are by query name, in the order of the spec."""

    title: str | None
    results: Mapping[str, ReportTable]
    warnings: tuple[ReportWarning, ...]
    models: tuple[ModelSummary, ...]
    rows: tuple[RowCount, ...]
    provenance: Provenance
