# What will a two-year warranty cost? Most of the units in the field have not failed yet. The data are made up.
title: Claims under a two-year warranty
data: compressors.csv  # months, status
define:
  term: 24
  failing: 1 - exp(-(term / life)^shape)  # the share of units that fail within the term
prior:
  shape: LogNormal(0.4, sd=0.5)  # above 1 means wear
  life: LogNormal(log(80), sd=1)  # the age by which 63% have failed
likelihood:
  months: Censored(Weibull(shape, scale=life), right=status == "running")
queries:
  wears_out: P(shape > 1)
  claim_rate: posterior(failing)
  reserve_per_unit: quantile(350 * failing, 0.9)  # at 350 a claim, enough in nine futures out of ten
  other_terms: sensitivity(mean(failing), term=[12, 24, 36])
