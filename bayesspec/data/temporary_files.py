"""Temporary files of one source."""

import errno
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from bayesspec.errors import SpecError

COPY_BUFFER_BYTES = 1 << 20
"""Chunk size for writing working copies, large enough that the per-call overhead is negligible."""
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class TemporaryFiles:
    """A private directory that is created on first use, and removed by `close` or at process exit."""

    def __init__(self) -> None:
        """Start with no directory; it is created when the first path is allocated."""
        self._directory: tempfile.TemporaryDirectory[str] | None = None
        self._file_counter = count()
        self._cleanups = ExitStack()

    def add_cleanup(self, cleanup: Callable[[], object]) -> None:
        """Call `cleanup` on `close`, before the files are removed."""
        self._cleanups.callback(cleanup)

    def allocate_path(self) -> Path:
        """Return an unused path in the directory, without creating a file there."""
        self._directory = self._directory or tempfile.TemporaryDirectory(prefix="bayesspec-")
        return Path(self._directory.name, str(next(self._file_counter)))

    @contextmanager
    def allocate_copy_path(self, name: str) -> Iterator[Path]:
        """Yield an unused path for a copy of the file `name`, and convert a full disk in the block to `SpecError`."""
        try:
            yield self.allocate_path()
        except OSError as error:
            if error.errno not in _DISK_FULL_ERRNOS:
                raise
            cause = f"cannot make a working copy of {name} in {tempfile.gettempdir()}: {error.strerror}"
            raise SpecError(cause, fix="Free disk space there, or set TMPDIR to another directory.") from None

    def close(self) -> None:
        """Run the registered cleanups, and remove the directory with its files."""
        self._cleanups.close()
        if self._directory:
            self._directory.cleanup()
