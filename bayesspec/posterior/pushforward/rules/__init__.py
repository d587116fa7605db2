"""Quadrature rules for expectations of expressions of random variables."""
