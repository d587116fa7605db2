"""A progress bar on a terminal's standard error, once a run has taken a while."""

import sys
import threading
import time
from collections.abc import Collection

from bayesspec.data import Source

_DISPLAY_DELAY_SECONDS = 1.5  # Shorter runs show no bar.
_REFRESH_INTERVAL_SECONDS = 0.2
_BAR_WIDTH = 30
_ACTIVITY_MARKER = "###"


def _format_bar(fraction: float | None, elapsed_seconds: float) -> str:
    """Return a bar filled to `fraction`, or if that is None a marker that moves with `elapsed_seconds`."""
    if fraction is None:
        position_count = _BAR_WIDTH - len(_ACTIVITY_MARKER) + 1
        position = int(elapsed_seconds / _REFRESH_INTERVAL_SECONDS) % position_count
        return f"[{' ' * position + _ACTIVITY_MARKER:{_BAR_WIDTH}}]     "
    return f"[{'#' * round(fraction * _BAR_WIDTH):{_BAR_WIDTH}}] {fraction:4.0%}"


class ProgressBar:
    """Shows the progress of a running scan of one of `sources`, or else the last reported fraction."""

    def __init__(self) -> None:
        """Create the bar with no progress. Its display thread starts when the context is entered."""
        self.sources: Collection[Source] = ()
        self._fraction: float | None = None
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_display_loop, daemon=True)

    def set_fraction(self, fraction: float) -> None:
        """Report that `fraction` of the fit, from 0 to 1, is complete."""
        self._fraction = fraction

    def __enter__(self) -> ProgressBar:
        if sys.stderr.isatty():
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run_display_loop(self) -> None:
        """Redraw the bar on standard error until the stop event is set, and then erase it."""
        start_time = time.monotonic()
        line = ""
        while not self._stop_event.wait(_REFRESH_INTERVAL_SECONDS if line else _DISPLAY_DELAY_SECONDS):
            source_fractions = [source.get_progress() for source in self.sources]
            scan_fractions = [fraction for fraction in source_fractions if fraction is not None]
            elapsed_seconds = time.monotonic() - start_time
            bar = _format_bar(scan_fractions[0] if scan_fractions else self._fraction, elapsed_seconds)
            line = f"{'reading' if scan_fractions else 'working'} {bar} {elapsed_seconds:.0f} s"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
