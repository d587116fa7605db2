data:
  heads: 14
prior:
  p: Beta(1, 1)  # any chance of heads is as plausible as any other
likelihood:
  heads: Binomial(20, p)
queries:
  - mean(p)
  - interval(p)
  - P(p > 0.5)
