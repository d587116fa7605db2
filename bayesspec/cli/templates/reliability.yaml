# Lifetimes, where some units have not failed yet.
# reliability.csv is made up. `failed` is 1 if the unit failed at that age, and 0 if it was still working.
title: How long do the bearings last?
data: reliability.csv
define:
  mission: 1000  # hours; try --set mission=2000
  B10: life * (-log(0.9))^(1 / shape)  # the age by which 10% have failed
prior:
  shape: LogNormal(0.4, sd=0.5)  # below 1 means early failures, and above 1 wear
  life: LogNormal(log(3000), sd=1.5)  # the age by which 63% have failed; put your own guess for 3000
likelihood:
  # `right` is the condition that marks a survivor. For a column of labels, write right=status == "running".
  hours: Censored(Weibull(shape, scale=life), right=failed == 0)
queries:
  weibull_shape: posterior(shape)
  characteristic_life: posterior(life)
  b10_life: interval(B10, level=0.9)
  survives_mission: P(predictive(hours) > mission)
