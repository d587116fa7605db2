# Step 7: the upper end of a uniform. The waits are made up.
# Only the number of waits and the longest one matter, and a Pareto prior stays a Pareto.
title: How far apart are the trams?
data:
  wait: [3.5, 8.2, 1.1, 11.4, 6.0, 9.7]
prior:
  gap: Pareto(shape=1, scale=5)  # at least five minutes
likelihood:
  wait: Uniform(0, gap)
queries:
  between_trams: posterior(gap)
  likeliest: interval(gap, method=hpd)  # it starts at the longest wait seen
  new_record: P(predictive(wait) > 11.4)
