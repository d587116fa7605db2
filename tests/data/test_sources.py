"""Run `SourceBattery` on in-memory arrays, on each file reader, and on each database."""

import csv
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy
from data.source_battery import SourceBattery

from bayesspec.data import Request, create_source_from_object, files
from bayesspec.data.connections import open_database_source


def transpose_columns(columns):
    return list(zip(*columns.values(), strict=True))


def quote_identifier(name):
    return '"' + name.replace('"', '""') + '"'


class StoredTableBattery(SourceBattery):
    @pytest.fixture
    def load_source(self, tmp_path, request):
        def load_source(**columns):
            source = self.create_source(tmp_path / "t", columns)
            request.addfinalizer(source.close)
            return source

        return load_source

    def create_source(self, path, columns):
        self.write_file(path, columns)
        return files.open_file_source(Request(["t"], {}, frozenset(columns), path.parent))


class DuckDbMixin:
    @pytest.fixture(autouse=True)
    def force_duckdb(self, monkeypatch):
        monkeypatch.setattr(files, "SMALL_FILE_THRESHOLD_BYTES", 0)


class TestArrays(StoredTableBattery):
    def create_source(self, path, columns):
        return create_source_from_object(columns, "t")


class TestCsv(StoredTableBattery):
    def write_file(self, path, columns):
        with path.open("w", newline="", encoding="utf-8") as stream:
            rows = [[f"{v:.0f}" if v == 5.0 else v for v in row] for row in transpose_columns(columns)]
            csv.writer(stream).writerows([list(columns), *rows])


class TestLargeCsv(DuckDbMixin, TestCsv):
    pass


class TestJson(StoredTableBattery):
    def write_file(self, path, columns):
        path.write_text(
            "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in transpose_columns(columns))
        )


class TestLargeJson(DuckDbMixin, TestJson):
    pass


class TestParquet(StoredTableBattery):
    def write_file(self, path, columns):
        pq.write_table(pa.table(columns), path)


class TestSqlite(StoredTableBattery):
    def create_source(self, path, columns):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(f"CREATE TABLE t ({', '.join(map(quote_identifier, columns))})")
            database.executemany(f"INSERT INTO t VALUES ({', '.join('?' * len(columns))})", transpose_columns(columns))
        return open_database_source(
            Request(["db", "SELECT * FROM t"], {}, frozenset(), Path(), {"db": f"sqlite:///{path}"})
        )


@pytest.mark.skipif("BAYESSPEC_TEST_POSTGRES" not in os.environ, reason="needs tests/data/postgres.sh")
class TestPostgres(StoredTableBattery):
    def create_source(self, path, columns):
        url, name = os.environ["BAYESSPEC_TEST_POSTGRES"], f"battery_{os.getpid()}"
        types = {int: sqlalchemy.BigInteger, float: sqlalchemy.Double, str: sqlalchemy.Text}
        fields = [sqlalchemy.Column(f"c{i}", types[type(values[0])]) for i, values in enumerate(columns.values())]
        table = sqlalchemy.Table(name, sqlalchemy.MetaData(), *fields)
        with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as connection:
            table.drop(connection, checkfirst=True)
            table.create(connection)
            connection.execute(table.insert().values(transpose_columns(columns)))
        query = (
            f"SELECT {', '.join(f'c{i} AS {quote_identifier(column)}' for i, column in enumerate(columns))} FROM {name}"
        )
        return open_database_source(Request(["db", query], {}, frozenset(), Path(), {"db": url}))
