# Step 3: how strong must a belief in a fair coin be to outweigh the data? The tosses are made up.
# Try: bayesspec run 03-the-prior-matters.yaml --set strength=200
title: Sixteen heads in twenty, under several priors
data:
  heads: 16
define:
  strength: 2  # the prior is worth this many tosses
prior:
  p: Beta(strength / 2, strength / 2)
likelihood:
  heads: Binomial(20, p)
queries:
  belief: posterior(p)
  by_strength: sensitivity(mean(p), strength=[1, 2, 10, 50, 200])
