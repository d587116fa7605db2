"""Render the explanation as text for a terminal or a pipe."""

from collections.abc import Sequence

from bayesspec.cli.explain.data_access import describe_table_access
from bayesspec.cli.explain.engine_selection import EngineSelection, select_model_engines
from bayesspec.cli.explain.example_values import build_example_state, format_example_value
from bayesspec.cli.explain.updates import UpdateTable, build_update_tables
from bayesspec.inference.builtin_engines import Engine
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.marginalization.base import MarginalizedFactor
from bayesspec.model.dataset.row_evaluator import VariableValues
from bayesspec.model.dataset.scanner import list_used_tables
from bayesspec.model.graph import LatentVariable
from bayesspec.numerics.special import ignore_float_errors
from bayesspec.posterior.analysis_builder import compute_row_counts
from bayesspec.report import ModelSummary, captions
from bayesspec.report.sheet import FormattedColumn, escape_unprintable, one_line, truncate_middle
from bayesspec.report.terminal import ANSI_BOLD, ANSI_DIM, INDENT, PLAIN_TERMINAL, Terminal
from bayesspec.session import Session

_DOUBLE_INDENT = INDENT * 2
_MAX_DISPLAYED_UPDATES = 24  # For each marginalized factor.
_MAX_PARAGRAPH_LENGTH = 600  # Characters; the middle of a longer text is elided.
_MAX_STATEMENT_LENGTH = 400  # Characters, likewise.
_ROW_FETCHING_QUERIES = ("trajectory", "check")


@ignore_float_errors
def render_explanation(session: Session, terminal: Terminal = PLAIN_TERMINAL) -> str:
    """Return text, formatted for `terminal`, that explains how the models of `session` will be solved.

    Each model has sections on its statements, its closed-form updates and its engine. A last section covers the data.
    """
    selections = select_model_engines(session)
    page = _ExplanationPage(terminal)
    for selection in selections:
        heading_suffix = "" if selection.summary.name is None else f" of {selection.summary.name}"
        _add_model_section(page, selection.summary)
        _add_closed_forms_section(page, selection.model, f"Closed forms{heading_suffix}")
        _add_engine_section(page, selection, session.context.engines, f"Engine{heading_suffix}")
    _add_data_section(page, session, selections)
    title = terminal.format_title(one_line(session.spec.title or ""))
    return terminal.join_blocks([title, *page.sections])


class _ExplanationPage:
    """Accumulates sections of lines that are formatted for `terminal`."""

    def __init__(self, terminal: Terminal) -> None:
        """Start a page with no sections, formatted for `terminal`."""
        self.terminal = terminal
        self.sections: list[list[str]] = []

    def start_section(self, heading: str) -> None:
        """Begin a new section with `heading` in bold."""
        self.sections.append(self.terminal.wrap_text(one_line(heading), "", "", ANSI_BOLD))

    def add_lines(self, lines: Sequence[str]) -> None:
        """Append already formatted `lines` to the current section."""
        self.sections[-1] += lines

    def add_paragraph(self, text: str, indent: str = INDENT, ansi_style: str = "") -> None:
        """Append `text` in `ansi_style`, truncated and wrapped, at `indent` with a hanging indent for later lines."""
        text = truncate_middle(one_line(text), _MAX_PARAGRAPH_LENGTH)
        self.add_lines(self.terminal.wrap_text(text, indent, indent + INDENT, ansi_style))


def _add_model_section(page: _ExplanationPage, summary: ModelSummary) -> None:
    """Add to `page` a section with the statements and the dependency edges of the model in `summary`."""
    page.start_section(f"Model {summary.name or ''}")
    entries = [(str(statement.role), statement.text) for statement in summary.statements]
    edges = [f"{', '.join(parents)} → {name}" for name, parents in summary.get_parents_by_name().items() if parents]
    entries += [("graph" if index == 0 else "", edge) for index, edge in enumerate(edges)]
    entries = [(label, truncate_middle(one_line(text), _MAX_STATEMENT_LENGTH)) for label, text in entries]
    page.add_lines(page.terminal.format_labeled_entries(entries))


def _add_closed_forms_section(page: _ExplanationPage, model: ConditionedModel, heading: str) -> None:
    """Add to `page`, under `heading`, the analytic updates of `model` and its variables without data, if it has any."""
    factors = [factor for factor in model.plan.marginalized_factors if factor.marginalized_names]
    prior_only_names = [name for name in model.graph.variables if name not in model.graph.observed_ancestors]
    if factors or prior_only_names:
        page.start_section(heading)
    state = build_example_state(model) if any(factor.conditioning_variables for factor in factors) else {}
    for index, factor in enumerate(factors):
        if index > 0:
            page.add_lines([""])
        _add_marginalized_factor(page, model, factor, state)
    if prior_only_names:
        if factors:
            page.add_lines([""])
        page.add_paragraph(f"{', '.join(prior_only_names)}: in no likelihood line, so taken from the prior")


def _add_marginalized_factor(
    page: _ExplanationPage, model: ConditionedModel, factor: MarginalizedFactor, state: VariableValues
) -> None:
    """Add to `page` the method and the update tables of `factor` in `model`, conditional on the example `state`."""
    likelihood_names = ", ".join(dict.fromkeys(likelihood.name for likelihood in factor.likelihood_factors))
    source_clause = f", from {likelihood_names}" if likelihood_names else ""
    page.add_paragraph(f"{', '.join(factor.marginalized_names)}: by {factor.description}{source_clause}")
    if factor.conditioning_variables:
        conditioning_names = ", ".join(factor.conditioning_variables)
        example = ", ".join(format_example_value(state, name) for name in factor.conditioning_variables)
        page.add_paragraph(f"The engine repeats this update for each value of {conditioning_names}.", _DOUBLE_INDENT)
        page.add_paragraph(f"As an example, not an answer, with {example}:", _DOUBLE_INDENT)
    updates = list(build_update_tables(model, factor, state))
    has_subheadings = len(updates) > 1
    for update in updates[:_MAX_DISPLAYED_UPDATES]:
        if has_subheadings:
            page.add_paragraph(update.name, _DOUBLE_INDENT, ANSI_BOLD)
        _add_update_table(page, update, _DOUBLE_INDENT + INDENT if has_subheadings else _DOUBLE_INDENT)
    if len(updates) > _MAX_DISPLAYED_UPDATES:
        page.add_paragraph(f"and {len(updates) - _MAX_DISPLAYED_UPDATES:,} more", _DOUBLE_INDENT, ANSI_DIM)


def _add_update_table(page: _ExplanationPage, update: UpdateTable, indent: str) -> None:
    """Add `update` to `page` at `indent`: as a table of levels, or as labeled lines if it has no key columns."""
    terminal = page.terminal
    priors = [one_line(text) for text in update.prior]
    if not update.key_columns:
        statistics = ", ".join(f"{name} = {cells[0]}" for name, cells in update.statistics.items())
        entries = [("prior", priors[0]), ("data", statistics), ("posterior", update.posterior[0])]
        page.add_lines(terminal.format_labeled_entries([(label, text) for label, text in entries if text], indent))
        return
    key_columns = [
        FormattedColumn(escape_unprintable(name), "key", list(map(escape_unprintable, cells)))
        for name, cells in update.key_columns.items()
    ]
    value_columns = [FormattedColumn(name, "figure", cells) for name, cells in update.statistics.items()]
    if len(set(priors)) == 1:
        page.add_lines(terminal.format_labeled_entries([("prior", priors[0])], indent))
    else:
        value_columns.insert(0, FormattedColumn("prior", "law", priors))
    value_columns.append(FormattedColumn("posterior", "law", update.posterior))
    page.add_lines(terminal.format_table(key_columns, value_columns, indent))
    if update.level_count > len(priors):
        page.add_paragraph(f"and {update.level_count - len(priors):,} more", indent, ANSI_DIM)


def _add_engine_section(
    page: _ExplanationPage, selection: EngineSelection, engines: Sequence[Engine], heading: str
) -> None:
    """Add to `page`, under `heading`, which of `engines` the `selection` uses and why, and any foreseeable failure."""
    model = selection.model
    page.start_section(f"{heading}: {selection.engine.name if selection.engine else 'none'}")
    if error := selection.error:
        page.add_paragraph(f"{error.cause[0].upper()}{error.cause[1:]}. {error.fix}")
    if model.plan.remaining_variables:
        _add_remaining_variables(page, selection, engines)
    elif selection.engine:
        page.add_paragraph("No unknown is left to integrate numerically or to sample.")
        if failures := model.find_improper_groups({}):
            group_count = len(model.dataset)
            group_clause = f" for {len(failures):,} of the {group_count:,} groups" if group_count > 1 else ""
            first_failure = next(iter(failures.values()))
            page.add_paragraph(f"There will be no answer{group_clause}: {first_failure.cause}.")


def _add_remaining_variables(page: _ExplanationPage, selection: EngineSelection, engines: Sequence[Engine]) -> None:
    """Add to `page` why variables of `selection` have no closed form, and why earlier `engines` were skipped."""
    model = selection.model
    labels_by_reason: dict[str, list[str]] = {}
    for variable in model.plan.remaining_variables:
        reason = model.plan.rejection_reasons[variable.name]
        labels_by_reason.setdefault(reason, []).append(_format_variable_with_size(model, variable))
    page.add_paragraph("What has no closed form, and why:")
    for reason, labels in labels_by_reason.items():
        page.add_paragraph(f"{', '.join(labels)}: {reason}", _DOUBLE_INDENT)
    # The list above explains the first engine. If none was selected, the selection's error explains the last.
    selected_index = engines.index(selection.engine) if selection.engine else -1
    for engine in engines[1:selected_index]:
        page.add_paragraph(f"Not by {engine.name}: {engine.objection(model) or 'another engine was forced'}.")
    if len(model.dataset) > 1 and selection.engine:
        page.add_paragraph(f"Each of the {len(model.dataset):,} groups is fitted by itself.")


def _format_variable_with_size(model: ConditionedModel, variable: LatentVariable) -> str:
    """Return the name of `variable`, noting if it is discrete or has several coordinates in `model`."""
    coordinate_count = model.count_coordinates(variable)
    notes = []
    if coordinate_count > 1:
        notes.append(f"{coordinate_count:,} numbers")
    if variable.prior.is_discrete:
        notes.append("discrete")
    return f"{variable.name} ({', '.join(notes)})" if notes else variable.name


def _add_data_section(page: _ExplanationPage, session: Session, selections: Sequence[EngineSelection]) -> None:
    """Add to `page` the row count of each table that `session` uses, and how the models of `selections` read it."""
    table_names = list_used_tables(session.models)
    if table_names:
        page.start_section("Data")
    for table_name, row_count in zip(table_names, compute_row_counts(session.scanner), strict=True):
        page.add_paragraph(f"{row_count.table}: {captions.describe_row_count(row_count)}")
        group_columns = session.scanner.select_available_dims(table_name, session.models.group_columns)
        for description in describe_table_access(selections, table_name, group_columns):
            page.add_paragraph(description, _DOUBLE_INDENT)
    query_names = [binding.name for binding, query in session.queries if query.query_name in _ROW_FETCHING_QUERIES]
    if table_names and query_names:
        page.add_paragraph(f"For {', '.join(query_names)}, the rows themselves are fetched in batches.")
