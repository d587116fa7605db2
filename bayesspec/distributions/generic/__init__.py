"""Numerical fallbacks for the methods that a distribution does not implement in closed form."""
