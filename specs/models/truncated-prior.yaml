# A prior with a hard bound. The counts are made up.
# With two choices, guessing scores one half, so the taster's true rate is no lower.
title: Can the taster tell two teas apart?
data:
  correct: 15
prior:
  p: Truncated(Beta(2, 2), lower=0.5)
likelihood:
  correct: Binomial(24, p)
queries:
  rate: posterior(p)
  skilled: P(p > 0.7)
