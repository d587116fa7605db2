"""Options and steps that several commands share."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bayesspec.cli import startup
from bayesspec.errors import SpecError
from bayesspec.redaction import redact_credentials

if TYPE_CHECKING:
    from bayesspec.runner import LoadedSpec
    from bayesspec.session import Session

PLUGIN_OPTION = click.option("--plugin", "plugins", multiple=True, metavar="FILE.py", help="Load a plugin from a file.")
_SPEC_OPTIONS = (
    click.argument("spec", type=click.Path(path_type=Path)),
    click.option("--data", metavar="PATH", help="Replace the spec's one table; - is standard input."),
    click.option("--set", "constants", multiple=True, metavar="NAME=VALUE", help="Replace a `define` constant."),
    click.option("--db", "databases", multiple=True, metavar="NAME=URL", help="Give a connection that sql() names."),
    click.option("--engine", metavar="NAME", help="Force exact, quadrature or sampling, as a cross-check."),
    click.option("--seed", type=int, metavar="N", help="Replace the seed of sampled answers."),
    click.option("--recount", is_flag=True, help="Count data again that a saved prior has already counted."),
    PLUGIN_OPTION,
)


def add_spec_options[F: Callable[..., object]](command: F) -> F:
    """Add the SPEC argument and the options that `open_spec` takes to the click `command`."""
    for option in reversed(_SPEC_OPTIONS):
        command = option(command)
    return command


def _parse_assignments(option: str, texts: Sequence[str]) -> dict[str, str]:
    """Parse the `NAME=VALUE` `texts` that were given for `option` into a dict."""
    pairs = [text.partition("=") for text in texts]
    # The text is not shown: after --db it may hold a password.
    if not all(name.strip() and separator and "://" not in name for name, separator, _ in pairs):
        raise SpecError(f"{option} takes a name, an equals sign and a value", fix=f"Write {option} NAME=VALUE.")
    return {name.strip(): value for name, _, value in pairs}


def open_spec(
    spec: Path, constants: Sequence[str], databases: Sequence[str], plugins: Sequence[str], **run_options: Any
) -> tuple[LoadedSpec, Session]:
    """Load `plugins` and the file `spec`, and open a session that closes with the command.

    `constants` and `databases` are `NAME=VALUE` texts, and `run_options` are the other fields of `RunOptions`.
    """
    from bayesspec.options import RunOptions
    from bayesspec.registry import load_registry
    from bayesspec.runner import load_spec, parse_constant_override

    registry = load_registry(plugins)
    loaded = load_spec(spec)
    startup.resume_garbage_collection()
    constant_texts = _parse_assignments("--set", constants)
    constant_values = {name: parse_constant_override(name, text) for name, text in constant_texts.items()}
    options = RunOptions(constants=constant_values, databases=_parse_assignments("--db", databases), **run_options)
    session = loaded.open_session(registry, options)
    click.get_current_context().call_on_close(session.tables.close)
    return loaded, session


def print_diagnostic(text: str) -> None:
    """Print `text` to standard error without credentials. A failure to print does not change the exit status."""
    with suppress(OSError):
        click.echo(redact_credentials(text), err=True)


def print_output(text: str, force_utf8: bool = False) -> None:
    """Print `text` to standard output in the terminal's encoding or, with `force_utf8`, as UTF-8 file content."""
    encoding = "utf-8" if force_utf8 else sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace"), nl=not text.endswith("\n"))
