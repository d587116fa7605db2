"""Deterministic integration over a few continuous variables."""
