"""Render the dependency graphs of a spec's models in Graphviz's DOT language."""

import textwrap
from collections.abc import Iterator

from bayesspec.cli.explain.engine_selection import EngineSelection, select_model_engines
from bayesspec.report.sheet import one_line, truncate_middle
from bayesspec.session import Session

_BLUE = "#1f66ad"
_ORANGE = "#d9720b"
_GRAY = "#737d8a"
_NODE_STYLES_BY_ROLE = {
    "prior": f'style=rounded, color="{_BLUE}"',
    "remaining": f'style=rounded, color="{_ORANGE}", penwidth=2',
    "likelihood": f'style="rounded,filled", color="{_BLUE}", fillcolor="#cfe0f2"',
    "define": f'style=dashed, color="{_GRAY}"',
    "given": 'style=filled, color="#eef1f5"',
}
_LABEL_LINE_LENGTH = 44  # Characters.
_MAX_LABEL_TEXT_LENGTH = 200  # Characters of one statement.


def render_dot(session: Session) -> str:
    """Render the models of `session` as one DOT graph, with a cluster for each named model.

    Variables that are not marginalized analytically, and so remain for an engine, are orange.
    """
    lines = [
        f'graph [fontname="Helvetica", labelloc=t, label={_format_dot_label(session.spec.title or "")}];',
        'node [fontname="Helvetica", fontsize=11, shape=box, margin="0.15,0.08"];',
        f'edge [color="{_GRAY}"];',
    ]
    for model_index, selection in enumerate(select_model_engines(session)):
        statements = list(_iterate_dot_statements(selection, f"m{model_index}_"))
        if selection.summary.name is not None:
            cluster_body = [f"label={_format_dot_label(selection.summary.name)};", f'color="{_GRAY}";', *statements]
            statements = [f"subgraph cluster_{model_index} {{", *(f"  {line}" for line in cluster_body), "}"]
        lines += statements
    return "\n".join(["digraph model {", *(f"  {line}" for line in lines), "}\n"])


def _iterate_dot_statements(selection: EngineSelection, id_prefix: str) -> Iterator[str]:
    """Yield the node statements, then the edge statements, of the model of `selection`. IDs begin with `id_prefix`."""
    summary = selection.summary
    remaining_roles = {variable.name: "remaining" for variable in selection.model.plan.remaining_variables}
    roles = summary.get_roles_by_name() | remaining_roles
    node_ids = {name: f"{id_prefix}{index}" for index, name in enumerate(roles)}
    label_texts: dict[str, list[str]] = {}
    for statement in summary.statements:
        label_texts.setdefault(statement.name, []).extend([statement.text, statement.method_description])
    for name, role in roles.items():
        label = _format_dot_label(*label_texts.get(name, [name]))
        yield f"{node_ids[name]} [label={label}, {_NODE_STYLES_BY_ROLE[role]}];"
    for name, parents in summary.get_parents_by_name().items():
        for parent in parents:
            yield f"{node_ids[parent]} -> {node_ids[name]};"


def _format_dot_label(*texts: str) -> str:
    """Return a quoted DOT string in which each of `texts` is truncated, wrapped and begins a new line.

    Backslashes and ampersands are escaped, since Graphviz interprets escapes and HTML entities even between quotes.
    """
    lines = []
    for text in texts:
        lines += textwrap.wrap(truncate_middle(one_line(text), _MAX_LABEL_TEXT_LENGTH), _LABEL_LINE_LENGTH)
    escaped_lines = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped_lines) + '"'
