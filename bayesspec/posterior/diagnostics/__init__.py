"""Warnings about a model, its priors and its data."""
