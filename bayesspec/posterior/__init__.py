"""Posterior computation: the fitted models of a spec, and the queries that are evaluated on them."""
