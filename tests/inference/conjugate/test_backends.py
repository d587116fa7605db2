"""Every family gives the same numbers from inline lists, from files and from each database."""

import csv
import os
from contextlib import contextmanager
from functools import cache
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy
from inference.conjugate.examples import CENSORED, FAMILIES, JOINT, MATRICES, build_table, format_inline_data
from inference.conjugate.local_spark import local_spark

import bayesspec
from bayesspec.data import files

EXAMPLES = FAMILIES | CENSORED | JOINT
BASES = (0, 10**9)
# Each row's term in these evidences is a difference of values as large as the data, and has their rounding error.
CANCELLING = ("beta-binomial", "beta-negative binomial", "multivariate mean")


def to_rows(columns):
    return list(zip(*(column.tolist() for column in columns.values()), strict=True))


# Each backend stores the tables, and gives the arguments of `compute_results` for each base.


@contextmanager
def store_in_parquet(directory):
    for base in BASES:
        pq.write_table(pa.table(build_table(base)), directory / f"{base}.parquet")
    yield lambda base: ([f'data rows = read("{(directory / f"{base}.parquet").as_posix()}")'], None)


@contextmanager
def store_in_csv(directory):
    for base in BASES:
        with (directory / f"{base}.csv").open("w", newline="") as stream:
            csv.writer(stream).writerows([list(build_table()), *to_rows(build_table(base))])
    yield lambda base: ([f'data rows = read("{(directory / f"{base}.csv").as_posix()}")'], None)


@contextmanager
def store_in_database(url):
    types = {"U": sqlalchemy.Text, "i": sqlalchemy.BigInteger, "f": sqlalchemy.Double}
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    schema = sqlalchemy.MetaData()
    tables = {}
    with engine.begin() as connection:
        for base in BASES:
            columns = [sqlalchemy.Column(name, types[values.dtype.kind]) for name, values in build_table(base).items()]
            tables[base] = sqlalchemy.Table(f"families_{uuid4().hex}", schema, *columns)
            tables[base].create(connection)
            connection.execute(tables[base].insert().values(to_rows(build_table(base))))
    yield lambda base: ([f'data rows = sql("db", "SELECT * FROM {tables[base].name}")'], {"db": url})
    schema.drop_all(engine)


def store_in_sqlite(directory):
    return store_in_database(f"sqlite:///{directory}/tables.db")


def store_in_postgres(directory):
    return store_in_database(os.environ.get("BAYESSPEC_TEST_POSTGRES") or pytest.skip("needs tests/data/postgres.sh"))


@contextmanager
def store_in_spark(directory):
    pytest.importorskip("bayesspec_spark", reason="needs plugins/bayesspec-spark installed")
    with local_spark(directory) as session:
        for base in BASES:
            session.createDataFrame(pa.table(build_table(base))).createOrReplaceTempView(f"table_{base}")
        yield lambda base: ([f'data rows = spark("table_{base}")'], None)


@pytest.fixture(
    scope="module", params=[store_in_parquet, store_in_csv, store_in_sqlite, store_in_postgres, store_in_spark]
)
def stored(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("tables")) as source, pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "SMALL_FILE_THRESHOLD_BYTES", 0)  # A small file would be read without DuckDB.
        yield source


def compute_results(name, base, data, databases=None):
    example = EXAMPLES[name]
    queries = [f"mean({variable})" for variable in example.variable_names]
    queries += [f"sd({variable})" for variable in example.variable_names if variable not in MATRICES]
    queries += ["evidence()"] if example.proper else []
    lines = [*data, f"define base = {base}", f"define y = {example.y}", *example.build_model_statements()]
    report = bayesspec.run("\n".join(lines + [f"query {query}" for query in queries]), databases=databases)
    assert {result.method for result in report.values()} == {"exact"}
    return {query: result["log_evidence" if query == "evidence()" else "value"] for query, result in report.items()}


@cache
def compute_inline_results(name, base):
    return compute_results(name, base, format_inline_data(build_table(base)))


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("name", EXAMPLES)
def test_backend_results_equal_inline_results(stored, name, base):
    actual = compute_results(name, base, *stored(base))
    for query, expected in compute_inline_results(name, base).items():
        rounding = 1e-13 * base if name in CANCELLING and query == "evidence()" else 0
        assert actual[query] == pytest.approx(expected, rel=1e-11, abs=rounding), query
