# Shares of several categories. The answers are made up.
title: How do staff get to work?
data:
  travel: [bus, bike, car, car, bike, bike, bus, car, bike, bike, car, bike, bus, bike]
prior:
  share: Dirichlet([1, 1, 1, 1], labels=["bike", "bus", "car", "foot"])  # nobody walked, but someone might
likelihood:
  travel: Categorical(share)
queries:
  shares: posterior(share)
  bike_beats_car: P(share["bike"] > share["car"])
  commonest: best(share)
