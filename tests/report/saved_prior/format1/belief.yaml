# The exact posterior from the data listed under `counted`, saved by bayesspec as the prior for the next batch.
# To use it, name this file in place of the spec's own priors: `prior: this-file.yaml`.
# In `lookup(column, labels, values, default)`, the default is the original prior's, for new levels.
format: 1
helpers: ["sigma_precision", "e_shared", "p_alpha", "p_beta", "p_weights", "p_weights_2", "e_mean", "e_mean_2", "e_mean_3", "e_mean_4", "e_precision", "a_mean", "a_mean_2", "a_mean_3", "a_mean_4", "a_precision"]
prior:
  p[arm]: Mixture([Point(0.5), Truncated(Beta(p_alpha, p_beta), upper=0.9)], weights=[p_weights, p_weights_2])
  shares[arm]: Dirichlet([1, 2], labels=["bus", "car"])
  shares["A"]: Dirichlet([3, 3], labels=["bus", "car"])
  shares["C"]: Dirichlet([2, 3], labels=["bus", "car"])
  shares["Zürich"]: Dirichlet([1, 4], labels=["bus", "car"])
  sigma_precision: Gamma(3, rate=0.21302879983138664)
  slope: Normal(2.1637721305552216, precision=21.70718954248366 * sigma_precision)
  e_shared[day]: Normal(0, precision=sigma_precision)
  e[day]: Normal(e_mean + e_mean_2 * slope + e_mean_3 * e_shared["mon"] + e_mean_4 * e_shared["tue"], precision=e_precision * sigma_precision)
  a[arm]: Normal(a_mean + a_mean_2 * slope + a_mean_3 * e["mon"] + a_mean_4 * e["tue"], precision=a_precision * sigma_precision)
  cost: Normal(3 * slope, sd=1)
define:
  sigma: sigma_precision^(-0.5)
  p_alpha: lookup(arm, ["A", "C", "Zürich"], [2, 2, 3], 1)
  p_beta: lookup(arm, ["A", "C"], [4, 3], 2)
  p_weights: lookup(arm, ["A", "C", "Zürich"], [0.29213053454576354, 0.33192516596258304, 0.3431066749844042], 0.25)
  p_weights_2: lookup(arm, ["A", "C", "Zürich"], [0.7078694654542365, 0.668074834037417, 0.6568933250155957], 0.75)
  e_mean: lookup(day, ["mon", "tue"], [1.098823529411765, 2.538088235294117], 0)
  e_mean_2: lookup(day, ["mon", "tue"], [-0.4588235294117648, -1.2705882352941176], 0)
  e_mean_3: lookup(day, ["mon", "tue"], [-0.6073289807960702, -0.4261669335662295], 0)
  e_mean_4: lookup(day, ["tue"], [0.4442421393655336], 0)
  e_precision: lookup(day, ["mon", "tue"], [8.81022724390599, 8.57493927596785], 1)
  a_mean: lookup(arm, ["A", "C", "Zürich"], [5.415384615384617, 7.111111111111111, 6.711111111111111], 0)
  a_mean_2: lookup(arm, ["A", "C", "Zürich"], [-2.4615384615384617, -3.5555555555555554, -3.111111111111111], 0)
  a_mean_3: lookup(arm, ["A", "C", "Zürich"], [-0.6153846153846154, -0.4444444444444444, -0.4444444444444444], 0)
  a_mean_4: lookup(arm, ["A", "C", "Zürich"], [-0.3076923076923077, -0.4444444444444444, -0.4444444444444444], 0)
  a_precision: lookup(arm, ["A", "C", "Zürich"], [3.2499999999999996, 2.25, 2.25], 0.25)
counted:
  - data: "first.csv"
    bytes: 161
    sha256: "3899467e0b1208dc8ec282c2c9e00aa3e1e02842118447455c4da1897168ac48"
complete: true
