"""Collect the compilation errors of a spec, to report them together and without duplicates."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from bayesspec.errors import Span, SpecError, SpecErrorGroup
from bayesspec.language.limits import MAX_REPORTED_ERRORS, LimitExceededError

_MAX_FAILED_STATEMENTS = 10 * MAX_REPORTED_ERRORS  # Above the reported count, since many failures are duplicates.


class DeduplicatedSpecError(SpecError):
    """An error that may occur at several spans. Only the first with each `deduplication_key` is reported."""

    def __init__(
        self, cause: str, span: Span | None = None, fix: str | None = None, deduplication_key: Hashable = None
    ) -> None:
        """Create a `SpecError` with `cause`, `span` and `fix`. `deduplication_key` defaults to `cause`."""
        super().__init__(cause, span, fix)
        self.deduplication_key = deduplication_key or cause


class UndeclaredNameError(DeduplicatedSpecError):
    """A name that the current model does not declare, although another candidate model may."""


class ErrorCollector:
    """Collects the errors of independently compiled statements."""

    def __init__(self) -> None:
        """Start with no errors."""
        self.errors: list[SpecError] = []
        self._failure_count = 0

    @contextmanager
    def capture_errors(self) -> Iterator[None]:
        """Record and suppress a `SpecError` from the body of the `with` statement.

        Raise all errors immediately after a `LimitExceededError`, a `RecursionError` or too many failures.
        """
        try:
            yield
        except RecursionError:
            fix = "Use fewer steps: combine names that are each defined from the next."
            self.errors.append(LimitExceededError("the definitions are nested too deeply in one another", fix=fix))
            self.raise_if_errors()
        except SpecError as error:
            self.errors.extend(error.errors if isinstance(error, SpecErrorGroup) else [error])
            self._failure_count += 1
            if isinstance(error, LimitExceededError) or self._failure_count >= _MAX_FAILED_STATEMENTS:
                self.raise_if_errors()

    def raise_if_errors(self) -> None:
        """Raise the first `MAX_REPORTED_ERRORS` distinct errors in source order as a `SpecErrorGroup`, if any."""
        distinct_errors: dict[Hashable, SpecError] = {}
        for error in sorted(self.errors, key=lambda error: error.span.start if error.span else -1):
            key = error.deduplication_key if isinstance(error, DeduplicatedSpecError) else (error.cause, error.span)
            distinct_errors.setdefault(key, error)
        if distinct_errors:
            raise SpecErrorGroup(list(distinct_errors.values())[:MAX_REPORTED_ERRORS]) from None
