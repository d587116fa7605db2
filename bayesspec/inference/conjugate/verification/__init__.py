"""Fixtures and reference quadrature for `bayesspec.testing`, independent of the engines."""
