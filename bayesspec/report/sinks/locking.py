"""An exclusive lock on a directory, which the operating system releases even after a crash and which leaves no file."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LOCK_TIMEOUT_SECONDS = 60  # As long as the sqlite sink waits for another writer.
_POLL_INTERVAL_SECONDS = 0.02  # About the duration of one commit.


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the lock on `directory`. Raise `TimeoutError` after waiting `LOCK_TIMEOUT_SECONDS` for it."""
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while (descriptor := _try_lock(directory)) is None:
        if time.monotonic() >= deadline:
            raise TimeoutError(errno.ETIMEDOUT, f"{directory} is still locked after {LOCK_TIMEOUT_SECONDS} seconds")
        time.sleep(_POLL_INTERVAL_SECONDS)
    try:
        yield
    finally:
        os.close(descriptor)


def _try_lock(directory: Path) -> int | None:
    """Return a file descriptor that holds the lock on `directory` until it is closed, or None if the lock is held."""
    if sys.platform == "win32":
        # Windows deletes an O_TEMPORARY file with its last handle, and denies access while the deletion is pending.
        try:
            return os.open(directory / ".bayesspec.lock", os.O_CREAT | os.O_EXCL | os.O_RDWR | os.O_TEMPORARY)
        except FileExistsError, PermissionError:
            return None
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return descriptor
