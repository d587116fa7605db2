"""The `bayesspec` command."""

import io
import os
from collections.abc import Sequence

import click

from bayesspec.cli import signals, startup
from bayesspec.cli.commands import bayesspec
from bayesspec.cli.common_options import print_diagnostic
from bayesspec.errors import BayesspecError, NoAnswer, SpecError


def run_command(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments` and return the exit status. Any failure is printed as a message."""
    try:
        return int(bayesspec.main(arguments, "bayesspec", standalone_mode=False) or 0)
    except click.ClickException as error:
        message = io.StringIO()
        error.show(message)
        print_diagnostic(message.getvalue().rstrip("\n"))
        return SpecError.exit_code
    except (Exception, KeyboardInterrupt) as raised:
        # Click turns both Ctrl-C and any EOFError into Abort.
        cause = (raised.__cause__ if isinstance(raised, click.Abort) else None) or raised
        if isinstance(cause, KeyboardInterrupt | click.Abort) or signals.was_interrupted():
            print_diagnostic("Stopped.")
            return signals.get_interrupt_status()
        if not isinstance(cause, BayesspecError) and os.environ.get("BAYESSPEC_DEBUG"):
            raise
        reported_error = cause if isinstance(cause, BayesspecError) else _wrap_unexpected_error(cause)
        print_diagnostic(str(reported_error))
        return reported_error.exit_code


def _describe_error_origin(error: BaseException) -> str:
    """Return "bayesspec" or a plugin's file and line, from the innermost frame of `error` outside any library."""
    import sysconfig
    import traceback

    library_paths = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        file = frame.f_code.co_filename
        if module.startswith("bayesspec."):
            break
        if "bayesspec" in module or not file.startswith((*library_paths, "<")):
            return f"a plugin, at {file}:{line}"
    return "bayesspec"


def _wrap_unexpected_error(error: BaseException) -> BayesspecError:
    """Convert `error`, which no part of bayesspec anticipated, to an error with a message and an exit status."""
    if isinstance(error, MemoryError):
        return NoAnswer("there is not enough memory for this", fix="Ask about fewer levels, rows or draws at once.")
    if isinstance(error, OSError):
        return SpecError(f"{error.filename or 'the system refused'}: {error.strerror or error}")
    fix = "Please report it, with the spec. BAYESSPEC_DEBUG=1 shows where it happened."
    return NoAnswer(f"there is a fault in {_describe_error_origin(error)}: {type(error).__name__}: {error}", fix=fix)


def main() -> None:
    """Configure the process, run the command in `sys.argv`, and exit with its status."""
    startup.configure_process()
    signals.install_handlers()
    status = run_command()
    signals.ignore_signals()
    startup.exit_process(status)
