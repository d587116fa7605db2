"""Numerical kernels that know only arrays and functions."""
