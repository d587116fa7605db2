"""Exact Bayesian answers from a small spec: `bayesspec.run("spec.yaml")`."""

from importlib import import_module
from typing import TYPE_CHECKING

from bayesspec.errors import BayesspecError, NoAnswer, SpecError

if TYPE_CHECKING:
    from bayesspec.report import Report, Result
    from bayesspec.runner import run

__all__ = ["BayesspecError", "NoAnswer", "Report", "Result", "SpecError", "run"]
__version__ = "0.1.0"
_LAZY_EXPORT_MODULES = {"run": "runner", "Report": "report", "Result": "report"}


def __getattr__(name: str) -> object:
    """Import the export `name` on first use, so that the command can configure NumPy before it loads."""
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module 'bayesspec' has no attribute {name!r}")
    return getattr(import_module(f"bayesspec.{_LAZY_EXPORT_MODULES[name]}"), name)
