data {
  int N, K;
  matrix[N, K] x;
  array[N] int n, y;
}
parameters {
  vector[K] b;
  real<lower=0, upper=10> sigma;
  vector[N] z;
}
transformed parameters {
  vector[N] effect = sigma * z;
}
model {
  b ~ normal(0, 2.5);
  z ~ std_normal();
  y ~ binomial_logit(n, x * b + effect);
}
