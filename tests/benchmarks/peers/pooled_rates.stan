data {
  int N;
  array[N] int n, y;
}
parameters {
  real<lower=0, upper=1> mu;
  real<lower=0> kappa;
  vector<lower=0, upper=1>[N] rate;
}
model {
  kappa ~ gamma(2, 0.05);
  rate ~ beta(mu * kappa, (1 - mu) * kappa);
  y ~ binomial(n, rate);
}
