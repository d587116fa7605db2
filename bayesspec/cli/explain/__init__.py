"""Explain how the models of a spec will be solved, without fitting them."""

from bayesspec.cli.explain.dot import render_dot
from bayesspec.cli.explain.text import render_explanation

__all__ = ["render_dot", "render_explanation"]
