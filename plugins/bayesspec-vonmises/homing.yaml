# Made-up data: the bearings on which twelve pigeons vanished from sight, in degrees clockwise from the way home.
title: Do the pigeons set off towards home?
data:
  bearing: [12, -25, 40, 8, -5, 63, 21, -48, 17, 30, -11, 95]
define:
  angle: bearing * pi / 180
models:
  oriented:
    prior:
      heading: VonMises(0, 0) # A concentration of 0 makes every heading equally likely.
    likelihood:
      angle: VonMises(heading, 3)
  lost:
    likelihood:
      angle: VonMises(0, 0)
queries:
  heading: posterior(heading)
  degrees: interval(heading * 180 / pi, method=hpd)
  homeward: P(-pi / 6 < heading < pi / 6)
  next_bird: predictive(oriented.angle)
  oriented: bayes_factor(oriented, lost)
