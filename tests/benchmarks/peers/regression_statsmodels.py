"""The coefficients of `y` on every other column, with their intervals, by pandas and statsmodels: DATA OUTPUT."""

import sys

import pandas as pd
from statsmodels.regression.linear_model import OLS
from statsmodels.tools import add_constant

path, output = sys.argv[1:]
rows = pd.read_parquet(path)
fit = OLS(rows["y"], add_constant(rows.drop(columns="y"))).fit()
fit.conf_int().set_axis(["lower", "upper"], axis=1).assign(mean=fit.params).to_csv(output)
