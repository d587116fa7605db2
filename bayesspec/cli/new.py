"""The `new` command."""

import shlex
from pathlib import Path

import click

from bayesspec.cli.common_options import print_output
from bayesspec.errors import SpecError


@click.command("new")
@click.argument("name", metavar="[TEMPLATE]", required=False)
@click.argument("directory", type=click.Path(path_type=Path), default=".")
def create_from_template(name: str | None, directory: Path) -> None:
    """Write a commented spec with sample data, or list the templates.

    The files go into DIRECTORY, or else the working directory. Nothing is overwritten.

    \b
    Examples:
      bayesspec new
      bayesspec new ab-test
      bayesspec new reliability bearings
    """
    from bayesspec.cli.templates import load_template, load_templates

    if name is None:
        templates = load_templates()
        width = max(map(len, templates))
        lines = [f"  {template.name:{width}}  {template.description}" for template in templates.values()]
        print_output("\n".join(["Templates:", *lines, "", "Write one with: bayesspec new ab-test"]))
        return
    template = load_template(name)
    if directory.suffix in (".yaml", ".yml", ".bayes") and not directory.is_dir():
        fix = f"Run `bayesspec new {template.name}`, and then rename {template.name}.yaml."
        raise SpecError(f"`new` takes a directory to write into, and {directory} is a spec's name", fix=fix)
    paths = template.write_files(directory)
    run_command = f"bayesspec run {shlex.quote(str(paths[0]))}"
    print_output(f"Wrote {' and '.join(map(str, paths))}. Next:\n  {run_command}\n  {run_command} -o report.html")
