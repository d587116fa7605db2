# Step 2: ways to sum up a skewed posterior. The counts are made up.
title: Two faulty parts in thirty
data:
  faulty: 2
prior:
  p: Uniform(0, 1)
likelihood:
  faulty: Binomial(30, p)
queries:
  # Each loss has its own best guess: the mean, the median and the mode.
  quadratic: estimate(p, loss=quadratic)
  absolute: estimate(p, loss=absolute)
  zero_one: estimate(p, loss=zero_one)
  # All three hold 90%. The shortest leans towards the mode.
  equal_tails: interval(p, level=0.9)
  shortest: interval(p, level=0.9, method=shortest)
  centered: interval(p, level=0.9, method=centered)
  confidence: classical(p, level=0.9)  # the frequentist's interval, for comparison
