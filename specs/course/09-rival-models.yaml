# Step 9: weighing models by how well each predicted the data. The throws are made up.
title: Is the die loaded towards six?
data:
  sixes: 17
likelihood:
  sixes: Binomial(60, p)
models:
  fair:
    weight: 3  # three times as plausible as the other, before the data
    define:
      p: 1 / 6
  loaded:
    prior:
      p: Beta(2, 4)
queries:
  factor: bayes_factor(loaded, fair)  # the data's part; it ignores the weights
  models: compare()
  sixes_in_the_next_sixty: average(predictive(sixes))
