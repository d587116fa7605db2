"""Limit BLAS to one thread: on small matrices more threads are slower, and their sums differ from run to run."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any


@cache
def _get_threadpool_controller() -> Any:
    """Return the cached threadpoolctl controller. The first call scans the loaded libraries."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def _limit_from_owner_thread() -> Iterator[None]:
    """Hold the limit in a thread of its own, since threadpoolctl lets only the thread that set a limit restore it."""
    controller = _get_threadpool_controller()
    is_set = threading.Event()
    is_released = threading.Event()

    def hold_until_released() -> None:
        """Set the limit, and restore it after `is_released`."""
        try:
            with controller.limit(limits=1, user_api="blas"):
                is_set.set()
                is_released.wait()
        finally:
            is_set.set()

    owner = threading.Thread(target=hold_until_released, name="bayesspec-blas-limit", daemon=True)
    owner.start()
    try:
        is_set.wait()
        yield
    finally:
        is_released.set()
        owner.join()


class _SharedLimit:
    """OpenBLAS's thread limit is process-wide, so the first of overlapping calls sets it and the last restores it."""

    def __init__(self) -> None:
        """Start with no holder, so that no limit applies."""
        self._lock = threading.Lock()
        self._holder_count = 0
        self._restore_stack = ExitStack()

    @contextmanager
    def hold_limit(self) -> Iterator[None]:
        """Keep the limit at one thread for the duration of the block."""
        with self._lock:
            if not self._holder_count:
                self._restore_stack.enter_context(_limit_from_owner_thread())
            self._holder_count += 1
        try:
            # MKL and OpenMP builds have a limit for each calling thread.
            with _get_threadpool_controller().limit(limits=1, user_api="blas"):
                yield
        finally:
            with self._lock:
                self._holder_count -= 1
                if not self._holder_count:
                    self._restore_stack.close()


_SHARED_LIMIT = _SharedLimit()


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a thread-safe context manager that limits BLAS to one thread, unless the environment already does."""
    # The command line sets this before NumPy loads, which avoids the scan of loaded libraries.
    if os.environ.get("OPENBLAS_NUM_THREADS") == "1":
        return nullcontext()
    return _SHARED_LIMIT.hold_limit()
