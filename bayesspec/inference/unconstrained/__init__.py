"""Transforms between latent variables and the unconstrained coordinates that engines use."""
