# Stop a pipeline, with exit status 1, unless a canary is safe.
# release-gate.csv is made up. In a pipeline, give fresh counts with --data counts.csv.
title: Is the canary safe to roll out?
data: release-gate.csv
define:
  margin: 1.25  # the canary may fail up to this many times as often
  safe: rate["canary"] < margin * rate["stable"]
prior:
  rate[build]: Beta(1, 1)
likelihood:
  errors: Binomial(requests, rate[build])
queries:
  error_rates: posterior(rate)
  within_margin: P(safe)
  gate: require(P(safe) > 0.95)
