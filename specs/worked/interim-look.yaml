# Halfway through a trial that borrows earlier controls: is it worth going on? The patients are made up.
title: Interim look at a two-arm trial
data:
  control_responses: 6
  treated_responses: 17
define:
  trust: 0.8  # the chance that earlier controls are like today's
  controls_to_come: 20
  treated_to_come: 40
  controls: 20
  treated: 40
prior:
  # The flat part takes over if today's controls disagree with the earlier ones.
  p_control: Mixture([Beta(12, 36), Beta(1, 1)], weights=[trust, 1 - trust])
  p_treated: Beta(1, 1)
likelihood:
  control_responses: Binomial(controls, p_control)
  treated_responses: Binomial(treated, p_treated)
queries:
  control: posterior(p_control)
  better_so_far: P(p_treated > p_control)
  # The trial succeeds if, at its end, P(p_treated > p_control) is above 0.975.
  will_succeed: >
    P(after(P(p_treated > p_control),
            predictive(control_responses, controls=controls_to_come),
            predictive(treated_responses, treated=treated_to_come)) > 0.975)
  borrowing: sensitivity(P(p_treated > p_control), trust=[0.01, 0.5, 0.8, 0.99])
