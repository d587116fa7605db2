# A spike and a slab: the data move weight between the parts of a mixture. The tosses are made up.
title: Exactly fair, or not?
data:
  heads: 33
prior:
  p: Mixture([Point(0.5), Beta(1, 1)], weights=[0.8, 0.2])
likelihood:
  heads: Binomial(50, p)
queries:
  belief: posterior(p)
  fair: P(p == 0.5)
