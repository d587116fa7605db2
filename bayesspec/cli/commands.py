"""The commands and their options. Each imports what it needs, so that `--help` is quick."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from bayesspec import __version__
from bayesspec.cli import signals, startup
from bayesspec.cli.common_options import add_spec_options, open_spec, print_diagnostic, print_output
from bayesspec.cli.explain_command import command as explain_command
from bayesspec.cli.families import list_families
from bayesspec.cli.new import create_from_template
from bayesspec.errors import SpecError, suggest_closest_name


class _SuggestingCommandGroup(click.Group):
    """A command group that suggests a correction for an unknown command."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Look up the command that `args` start with in the context `ctx`, or raise `SpecError` with a suggestion."""
        name = args[0]
        if name not in self.commands and not name.startswith("-"):
            is_file_name = "." in name
            fix = (
                f"Write: bayesspec run {name}"
                if is_file_name
                else suggest_closest_name(name, self.commands, "commands")
            )
            raise SpecError(f"there is no command `{name}`", fix=fix)
        return super().resolve_command(ctx, args)


@click.group(
    cls=_SuggestingCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, message="bayesspec %(version)s")
def bayesspec() -> None:
    """Exact Bayesian answers from a small spec.

    \b
    Start with:
      bayesspec new ab-test
      bayesspec run ab-test.yaml -o report.html
    """
    startup.defer_numpy_subpackages()


@bayesspec.command()
@add_spec_options
@click.option("--sink", "sinks", multiple=True, metavar="NAME[=PATH]", help="Use this sink; see below.")
@click.option("-o", "--output", "outputs", multiple=True, metavar="PATH", help="Write a file, by its ending's sink.")
@click.option("--force", is_flag=True, help="Replace a file that is not an earlier output of its sink.")
def run(sinks: Sequence[str], outputs: Sequence[str], force: bool, **options: Any) -> int:
    """Answer a spec's queries.

    The sinks are console, json, csv, parquet, sqlite, markdown, html and prior. The exit status is 0 if answered, 1 if
    a `require` failed, 2 for a mistake in the spec, the data or the call, and 3 if there is no trustworthy answer.

    --sink and -o replace the spec's sinks, except those that keep state, such as prior and sqlite.

    \b
    Examples:
      bayesspec run spec.yaml
      bayesspec run spec.yaml --data march.csv --sink console -o report.html
    """
    from bayesspec.cli.progress import ProgressBar
    from bayesspec.options import merge_destinations
    from bayesspec.report.sinks import resolve_destination, write_report
    from bayesspec.runner import run_session

    with ProgressBar() as progress:
        loaded, session = open_spec(**options, progress=progress.set_fraction)
        progress.sources = list(session.tables.sources.values())
        available_sinks = session.registry.sinks
        destinations = []
        for name, separator, path in (text.partition("=") for text in sinks):
            destinations.append(resolve_destination(name, path if separator else None, available_sinks))
        destinations += [resolve_destination(None, path, available_sinks) for path in outputs]
        destinations = merge_destinations(destinations, loaded.spec, loaded.directory, session.registry)
        report = run_session(loaded, session, destinations, force)
    # A run that has begun to commit finishes with its usual status, so that no caller retries a saved batch.
    write_report(report, destinations, force=force, before_commit=signals.ignore_signals)
    if not any(destination.path is None and destination.sink.includes_warnings for destination in destinations):
        for warning in report.warnings:
            print_diagnostic(f"warning: {warning.code}: {warning.message}")
    for destination in destinations:
        if destination.path and sys.stderr.isatty():
            print_diagnostic(f"Wrote {destination.path}")
    return 0 if report.passed else 1


@bayesspec.command()
@add_spec_options
def check(**options: Any) -> None:
    """Report every mistake in a spec and its data, without fitting.

    \b
    Example:
      bayesspec check spec.yaml
    """
    from bayesspec.options import resolve_spec_destinations

    loaded, session = open_spec(**options)
    resolve_spec_destinations(loaded.spec, loaded.directory, session.registry)
    session.analysis  # noqa: B018
    for code, message in session.warning_collector.warnings:
        print_diagnostic(f"warning: {code}: {message}")
    print_output(f"{loaded.path}: no mistakes found")


@bayesspec.command()
@click.argument("spec", type=click.Path(path_type=Path))
def convert(spec: Path) -> None:
    """Print a YAML spec as .bayes, or a .bayes spec as YAML.

    \b
    Example:
      bayesspec convert spec.yaml > spec.bayes
    """
    from bayesspec import language

    print_output(language.convert_spec_format(language.read_document(spec)), force_utf8=True)


@bayesspec.command()
def schema() -> None:
    """Print a JSON Schema of the YAML spelling, for editors.

    \b
    Example:
      bayesspec schema > bayesspec.schema.json
    """
    import json

    from bayesspec import language

    print_output(json.dumps(language.build_json_schema(), indent=2), force_utf8=True)


for subcommand in (explain_command, list_families, create_from_template):
    bayesspec.add_command(subcommand)
