"""The `families` command."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from bayesspec.cli.common_options import PLUGIN_OPTION, print_output

if TYPE_CHECKING:
    from bayesspec.registry import Registry

_LINE_WIDTH = 80
_FAMILY_NOTES = (
    "c is any known factor, and a any known offset. A Gamma prior on a rate or a precision can also be an InverseGamma "
    "on its reciprocal. Each family takes truncated, mixed and improper priors too.",
    "Joint forms are built in: normal-gamma, the multivariate normal with a Wishart or an inverse Wishart, and linear "
    "regression.",
)
_OTHER_REGISTRY_FIELDS = ("distributions", "queries", "engines", "sources", "sinks")


@click.command("families")
@PLUGIN_OPTION
def list_families(plugins: Sequence[str]) -> None:
    """List the conjugate families, and all else that is registered.

    Each is shown with where it came from: bayesspec itself, an installed plugin, or a --plugin file.

    \b
    Examples:
      bayesspec families
      bayesspec families --plugin rayleigh.py
    """
    from bayesspec.registry import load_registry

    registry = load_registry(plugins)
    parts = [*_format_family_tables(registry), *(textwrap.fill(note, _LINE_WIDTH) for note in _FAMILY_NOTES)]
    parts += [part for field in _OTHER_REGISTRY_FIELDS for part in _format_name_lists(registry, field)]
    print_output("\n\n".join(parts))


def _group_names_by_origin(registry: Registry, field: str) -> dict[str, list[str]]:
    """Return the extension names in `field` of `registry`, grouped under a heading for each origin."""
    from bayesspec.registry import BUILT_IN_ORIGIN

    names_by_heading: dict[str, list[str]] = {}
    for name in getattr(registry, field):
        origin = registry.origins[field, name]
        origin_phrase = origin if origin == BUILT_IN_ORIGIN else f"from {origin}"
        names_by_heading.setdefault(f"{field.capitalize()} {origin_phrase}", []).append(name)
    return names_by_heading


def _format_family_tables(registry: Registry) -> list[str]:
    """Return one aligned text table of the families in `registry` for each origin."""
    tables = []
    for heading, names in _group_names_by_origin(registry, "families").items():
        families = [registry.families[name] for name in names]
        rows = [("name", "prior on t", "likelihood")]
        rows += [(family.name, family.prior.__name__, family.format_likelihood()) for family in families]
        name_width, prior_width = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"  {name:{name_width}}  {prior:{prior_width}}  {likelihood}" for name, prior, likelihood in rows]
        tables.append("\n".join([heading, *lines]))
    return tables


def _format_name_lists(registry: Registry, field: str) -> list[str]:
    """Return one wrapped list of the extension names in `field` of `registry` for each origin."""
    return [
        heading + "\n" + textwrap.indent(textwrap.fill(", ".join(names), _LINE_WIDTH - 2), "  ")
        for heading, names in _group_names_by_origin(registry, field).items()
    ]
