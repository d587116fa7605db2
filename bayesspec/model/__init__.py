"""Compile the AST of a spec into a validated graph of latent variables and likelihood factors."""
