"""A beta posterior's mean and interval for each segment, by DuckDB and scipy.special: DATA OUTPUT."""

import csv
import sys

import duckdb
from scipy.special import betaincinv

path, output = sys.argv[1:]
query = f"SELECT segment, COUNT(*) AS n, SUM(converted)::DOUBLE AS x FROM '{path}' GROUP BY segment ORDER BY segment"
counts = duckdb.sql(query).fetchnumpy()
alpha, beta = 1 + counts["x"], 1 + counts["n"] - counts["x"]
columns = counts["segment"], alpha / (alpha + beta), betaincinv(alpha, beta, 0.025), betaincinv(alpha, beta, 0.975)
with open(output, "w", newline="") as stream:
    writer = csv.writer(stream)
    writer.writerow(["segment", "mean", "lower", "upper"])
    writer.writerows(zip(*(column.tolist() for column in columns), strict=True))
