"""Monte Carlo integration of a density: adaptive importance sampling, with Markov chains as a fallback."""
