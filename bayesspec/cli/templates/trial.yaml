# A two-arm trial, and its chance of success.
# trial.csv is made up. It has a row for each arm, with the patients seen so far.
title: Does the treatment raise the response rate?
data: trial.csv
define:
  to_come: 40  # patients still to be seen in each arm
  benefit: p["treated"] - p["control"]
prior:
  p[arm]: Beta(1, 1)
likelihood:
  responses: Binomial(patients, p[arm])
queries:
  response_rates: posterior(p)
  difference: posterior(benefit)
  better: P(benefit > 0)
  # The chance that P(benefit > 0) will be above 0.975 once the rest have been seen.
  will_succeed: P(after(P(benefit > 0), predictive(responses, patients=to_come)) > 0.975)
