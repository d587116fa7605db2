"""Run a spec with a CPU timeout, treating every warning as an error."""

import signal
import warnings
from contextlib import contextmanager

import bayesspec


class CpuTimeoutError(BaseException):
    """Not an `Exception`, so that nothing in the product catches it."""


@contextmanager
def limit_cpu_time(timeout_seconds):
    def raise_timeout(*_):
        raise CpuTimeoutError(f"more than {timeout_seconds} s")

    previous_handler = signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, timeout_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous_handler)


def run_or_capture_error(spec, timeout_seconds=60):
    """Return the report or the `BayesspecError` of `spec`, after checking that it formats. Other errors propagate."""
    with limit_cpu_time(timeout_seconds), warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            report = bayesspec.run(spec + "\n")
        except bayesspec.BayesspecError as error:
            assert "error: " in str(error)
            return error
        assert report.to_json() and repr(report)
        return report
