"""Large tables, whole process: many segments from CSV and Parquet, ten times as many rows, and a regression.

The data are synthetic. `bench_ten_times_the_rows` needs 1.3 GB of disk.
"""

import csv
import math

from harness import BAYESSPEC, PEERS, PYTHON, BenchmarkRow, make_process_job, time_jobs

ROW_COUNT = 10_000_000
SEGMENT_COUNT = 100_000
PREDICTOR_COUNT = 10
FORMATS = {"csv": "CSV", "parquet": "Parquet"}

SEGMENTS_SPEC = """\
prior:
  rate[segment]: Beta(1, 1)
likelihood:
  converted: Bernoulli(rate[segment])
queries:
  mean: mean(rate)
  interval: interval(rate)
"""
BY_SPEC = "by: segment\n" + SEGMENTS_SPEC.replace("[segment]", "")


def export_query(query, path):
    """Write the result of `query` to `path` in a subprocess, since a child's peak memory includes its parent's."""
    make_process_job(*PYTHON, "-c", "import sys, duckdb; duckdb.sql(sys.argv[1])", f"COPY ({query}) TO '{path}'")()
    return path


def build_uniform_sql(salt):
    """Build SQL for a pseudorandom number in (0, 1), determined by the row index `i` and `salt`."""
    return f"((HASH(HASH(i) // 2 + {salt}) % 1000000000 + 0.5) / 1e9)"


def write_visits(path, row_count):
    segments = f"SELECT i, HASH(i) % {SEGMENT_COUNT} AS s FROM range({row_count}) AS t(i)"
    converted = f"({build_uniform_sql(1)} < 0.02 + s % 97 / 400)::INT"
    return export_query(f"SELECT 'seg' || s AS segment, {converted} AS converted FROM ({segments})", path)


def make_bayesspec_job(spec, data):
    """Return a job that runs `spec` on the file `data`, and writes `ours.csv` beside it."""
    path = data.with_name(f"{abs(hash(spec))}.yaml")
    path.write_text(spec)
    return make_process_job(*BAYESSPEC, "run", path, "--data", data, "-o", data.with_name("ours.csv"))


def make_peer_job(script, data):
    """Return a job that runs the peer `script` on the file `data`, and writes `theirs.csv` beside it."""
    return make_process_job(*PYTHON, PEERS / script, data, data.with_name("theirs.csv"))


def assert_intervals_agree(directory):
    """Assert that the last outputs of bayesspec and the peer in `directory` have the same lower bounds."""

    def read_lower_bounds(name):
        with (directory / name).open(newline="") as stream:
            return sorted(float(row["lower"]) for row in csv.DictReader(stream) if row["lower"])

    for actual, expected in zip(read_lower_bounds("ours.csv"), read_lower_bounds("theirs.csv"), strict=True):
        assert math.isclose(actual, expected, rel_tol=1e-8), (actual, expected)


def bench_segments(directory):
    for extension, goal in (("csv", 2), ("parquet", 2.5)):
        data = write_visits(directory / f"visits.{extension}", ROW_COUNT)
        jobs = make_bayesspec_job(SEGMENTS_SPEC, data), make_bayesspec_job(BY_SPEC, data)
        indexed, by, pandas, script = time_jobs(
            *jobs, make_peer_job("segments_pandas.py", data), make_peer_job("segments_duckdb.py", data), repeats=9
        )
        assert_intervals_agree(directory)
        job = f"{ROW_COUNT:,} rows in {SEGMENT_COUNT:,} segments, from {FORMATS[extension]}"
        yield BenchmarkRow(job, indexed, "pandas and conjugate-models", pandas, goal)
        yield BenchmarkRow(job, indexed, "a DuckDB and SciPy script", script, 1 / 1.5)
        yield BenchmarkRow(f"{job}, with `by`", by, "a DuckDB and SciPy script", script, 1 / 1.5)


def bench_ten_times_the_rows(directory):
    for extension, name in FORMATS.items():
        small, large = (
            write_visits(directory / f"small.{extension}", ROW_COUNT),
            write_visits(directory / f"large.{extension}", 10 * ROW_COUNT),
        )
        baseline, tenfold = time_jobs(
            make_bayesspec_job(SEGMENTS_SPEC, small), make_bayesspec_job(SEGMENTS_SPEC, large), repeats=1, warm_up=False
        )
        large.unlink()
        yield BenchmarkRow(
            f"{10 * ROW_COUNT:,} rows from {name}", tenfold, "bayesspec on a tenth of the rows", baseline, 1 / 11
        )


def build_regression_spec():
    slopes = range(1, PREDICTOR_COUNT + 1)
    priors = "".join(f"  b{j}: Flat()\n" for j in range(PREDICTOR_COUNT + 1))
    mean = "b0" + "".join(f" + b{j} * x{j}" for j in slopes)
    queries = "".join(f"  b{j}: posterior(b{j})\n" for j in range(PREDICTOR_COUNT + 1))
    return f"prior:\n{priors}  sigma: LogFlat()\nlikelihood:\n  y: Normal({mean}, sd=sigma)\nqueries:\n{queries}"


def write_measurements(path, row_count):
    slopes = range(1, PREDICTOR_COUNT + 1)
    predictors = ", ".join(f"{build_uniform_sql(j)} AS x{j}" for j in slopes)
    noise = f"SQRT(-2 * LN({build_uniform_sql(98)})) * COS(2 * PI() * {build_uniform_sql(99)})"
    response = " + ".join(f"{j / 4} * x{j}" for j in slopes)
    return export_query(f"SELECT {predictors}, 3 + {response} + {noise} AS y FROM range({row_count}) AS t(i)", path)


def bench_regression(directory):
    row_count = 1_000_000
    data = write_measurements(directory / "rows.parquet", row_count)
    timing, peer_timing = time_jobs(
        make_bayesspec_job(build_regression_spec(), data), make_peer_job("regression_statsmodels.py", data)
    )
    assert_intervals_agree(directory)
    job = f"a regression of {row_count:,} rows on {PREDICTOR_COUNT} columns, from Parquet"
    yield BenchmarkRow(job, timing, "pandas and statsmodels", peer_timing, 2)
