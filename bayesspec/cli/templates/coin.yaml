# One proportion: heads, faults, or yes in a survey.
# The counts are made up. Put yours in their place.
title: Is the coin biased?
data:
  successes: 31
  trials: 50
prior:
  # Beta(a, b) is worth a successes and b failures. Beta(1, 1) is flat.
  # To state a range, write Elicit(Beta, lower=0.3, upper=0.7, mass=0.9).
  p: Beta(1, 1)
likelihood:
  successes: Binomial(trials, p)
queries:
  proportion: posterior(p)
  above_half: P(p > 0.5)
  next_ten: predictive(successes, trials=10)
