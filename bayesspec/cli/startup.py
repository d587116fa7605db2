"""Process-wide settings that shorten the command's start-up. A small run is mostly imports."""

import gc
import importlib.util
import os
import sys
from typing import NoReturn

_IMPORT_GC_THRESHOLD = 1_000_000  # Allocations between collections. Imports create many objects and no garbage.
_RUN_GC_THRESHOLDS = (1000, 5, 5)  # Fits leave large arrays in reference cycles, so collect often (empirical).
# Importing scipy.special reads every attribute of NumPy, which would load these subpackages, and with them pytest.
_UNUSED_NUMPY_SUBPACKAGES = ("f2py", "testing", "ma", "polynomial")


def configure_process() -> None:
    """Limit BLAS to one thread, and suspend garbage collection. Call it before NumPy is imported."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    gc.set_threshold(_IMPORT_GC_THRESHOLD)


def defer_numpy_subpackages() -> None:
    """Import the NumPy subpackages that few runs use with `importlib.util.LazyLoader`, so they load on first use."""
    import numpy as np

    for name in _UNUSED_NUMPY_SUBPACKAGES:
        qualified_name = f"numpy.{name}"
        spec = None if qualified_name in sys.modules else importlib.util.find_spec(qualified_name)
        if spec and spec.loader:
            spec.loader = importlib.util.LazyLoader(spec.loader)
            module = importlib.util.module_from_spec(spec)
            sys.modules[spec.name] = module
            spec.loader.exec_module(module)
            setattr(np, name, module)


def resume_garbage_collection() -> None:
    """Exclude the imported objects from garbage collection, and collect frequently from now on."""
    gc.freeze()
    gc.set_threshold(*_RUN_GC_THRESHOLDS)


def exit_process(status: int) -> NoReturn:
    """Exit with `status`, which a standard stream that cannot be flushed does not change."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            # Python flushes again as it exits, and would exit with the status 120.
            with open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), stream.fileno())
    sys.exit(status)
