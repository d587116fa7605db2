"""Factors of a model whose latent variables are integrated or summed out, conditional on the other variables."""
