"""Choose which latent variables are marginalized, by which method, and which remain for an engine."""
