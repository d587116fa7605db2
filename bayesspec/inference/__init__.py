"""Fitting a model: analytic marginalization where it applies, and quadrature or sampling for the rest."""
