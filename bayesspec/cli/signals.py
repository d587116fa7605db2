"""Turning termination signals into `KeyboardInterrupt`, so that temporary files are removed as the stack unwinds."""

import signal
import sys
from types import FrameType

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SIGNAL_STATUS_OFFSET = 128  # A shell reports a process that signal N ended with the status 128 + N.
# Kept outside the exception, because database drivers replace the exception that interrupts them.
_received_signals: list[int] = []


def install_handlers() -> None:
    """Handle each termination signal that the parent process, such as `nohup`, has not set to be ignored."""
    for signal_number in _SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _raise_interrupt)


def ignore_signals() -> None:
    """Ignore the signals that `install_handlers` handles, for the rest of the process."""
    for signal_number in _SIGNALS:
        if signal.getsignal(signal_number) is _raise_interrupt:
            signal.signal(signal_number, _discard_signal)


def was_interrupted() -> bool:
    """Return whether a signal has interrupted the command, whichever exception that ended in."""
    return bool(_received_signals)


def get_interrupt_status() -> int:
    """Return the exit status of an interrupted command."""
    return _SIGNAL_STATUS_OFFSET + (_received_signals[0] if _received_signals else signal.SIGINT)


def _raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
    """Record `signal_number` and interrupt `frame`, unless it is cleaning up after an earlier interrupt."""
    _received_signals.append(signal_number)
    if not isinstance(sys.exception(), KeyboardInterrupt):
        raise KeyboardInterrupt


def _discard_signal(signal_number: int, frame: FrameType | None) -> None:
    """Let `frame` continue. With `SIG_IGN`, Python would report a `signal_number` that is already pending."""
