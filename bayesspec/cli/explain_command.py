"""The `explain` command."""

import sys
from typing import Any

import click

from bayesspec.cli.common_options import add_spec_options, open_spec, print_output


@click.command("explain")
@add_spec_options
@click.option("--dot", is_flag=True, help="Print the model's graph for Graphviz, and nothing else.")
def command(dot: bool, **options: Any) -> None:
    """Show how a spec's model will be solved, without fitting it.

    That is: the model's graph, each conjugate update with your numbers in it, what is left for quadrature or sampling
    and why, and how each table is read.

    \b
    Examples:
      bayesspec explain spec.yaml
      bayesspec explain spec.yaml --dot | dot -Tsvg > model.svg
    """
    from bayesspec.cli.explain import render_dot, render_explanation
    from bayesspec.report.terminal import Terminal

    _, session = open_spec(**options)
    output = render_dot(session) if dot else render_explanation(session, Terminal.from_stream(sys.stdout))
    print_output(output, force_utf8=dot)
