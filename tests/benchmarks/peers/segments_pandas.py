"""A beta posterior's mean and interval for each segment, by pandas and conjugate-models: DATA OUTPUT."""

import sys

import pandas as pd
from conjugate.distributions import Beta
from conjugate.models import binomial_beta

path, output = sys.argv[1:]
read = pd.read_parquet if path.endswith(".parquet") else pd.read_csv
counts = read(path).groupby("segment")["converted"].agg(["count", "sum"])
posterior = binomial_beta(n=counts["count"].to_numpy(), x=counts["sum"].to_numpy(), prior=Beta(1, 1)).dist
lower, upper = posterior.interval(0.95)
pd.DataFrame({"mean": posterior.mean(), "lower": lower, "upper": upper}, index=counts.index).to_csv(output)
