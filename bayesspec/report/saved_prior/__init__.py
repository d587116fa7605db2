"""Saved priors: writing an exact posterior as the `prior:` section for the next batch of data, and reading it back."""
