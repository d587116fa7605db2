"""The `sql` source: query validation, error messages and password masking."""

import os
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy
from data.source_battery import make_label_leaf, make_number_leaf, read_column

from bayesspec.data import Request
from bayesspec.data.connections import open_database_source
from bayesspec.errors import SpecError

POSTGRES_URL = os.environ.get("BAYESSPEC_TEST_POSTGRES")
needs_postgres = pytest.mark.skipif(not POSTGRES_URL, reason="needs tests/data/postgres.sh")


def open_query(query, url=None, name="db"):
    return closing(open_database_source(Request([name, query], {}, frozenset(), Path(), {"db": url} if url else {})))


@pytest.fixture
def url(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a b.db")) as database:
        database.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (2), ('1.5'), (3.0)")
    return f"sqlite:///{tmp_path}/a b.db"


def test_database_url_is_read_from_environment(url, monkeypatch):
    with pytest.raises(SpecError, match="BAYESSPEC_DB_MY_SHOP"):
        open_query("SELECT 1", name="my-shop")
    monkeypatch.setenv("BAYESSPEC_DB_MY_SHOP", url)
    with open_query("WITH u AS (SELECT x FROM t) SELECT x FROM u ORDER BY x + 0; -- sorted", name="my-shop") as source:
        assert read_column(source, make_number_leaf("x")) == [1.5, 2, 3]
        assert [path.name for path in source.files] == ["a b.db"]


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM t",
        "SELECT 1; DROP TABLE t",
        "SELECT * INTO u FROM t",
        "PRAGMA user_version = 1",
        "",
        "SELECT 1) x --",
    ],
)
def test_query_other_than_single_select_raises_error(url, query):
    with pytest.raises(SpecError, match=r"single SELECT|cannot be read"):
        open_query(query, url)


def test_connection_and_query_errors_name_cause(url, tmp_path):
    with pytest.raises(SpecError, match="no such table: absent"):
        open_query("SELECT * FROM absent", url)
    with pytest.raises(SpecError, match="not its URL"):
        open_query("SELECT 1", name=url)
    with pytest.raises(SpecError, match="cannot connect to `db`"):
        open_query("SELECT 1", f"sqlite:///{tmp_path}/absent.db")
    assert not (tmp_path / "absent.db").exists()


def test_missing_dependency_error_gives_install_command(url, monkeypatch):
    monkeypatch.delitem(sys.modules, "bayesspec.data.database", raising=False)
    monkeypatch.setitem(sys.modules, "sqlglot", None)
    with pytest.raises(SpecError, match="pip install sqlalchemy sqlglot"):
        open_query("SELECT 1", url)


@pytest.mark.parametrize("scheme", ["postgres://", "postgresql://", "postgresql:", "unknown://"])
def test_connection_error_hides_password(scheme):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(SpecError, match="`db`") as raised:
            open_query("SELECT 1", f"{scheme}ann:hunter2@127.0.0.1:{bound_socket.getsockname()[1]}/shop")
    assert "hunter2" not in str(raised.value)


@needs_postgres
def test_postgres_types_convert_to_labels():
    query = "SELECT DATE '2024-01-05' a, TIMESTAMP '2024-01-05' b, TRUE c, 5.00 d, 'NaN'::float8 e, 'x '::char(4) f"
    with open_query(query, POSTGRES_URL) as source:
        assert [read_column(source, make_label_leaf(name))[0] for name in "abcdef"] == [
            "2024-01-05",
            "2024-01-05",
            "true",
            "5",
            "",
            "x",
        ]


@needs_postgres
def test_postgres_write_in_query_raises_error():
    with sqlalchemy.create_engine(POSTGRES_URL, poolclass=sqlalchemy.NullPool).begin() as connection:
        connection.exec_driver_sql("CREATE SEQUENCE IF NOT EXISTS counter")
    with (
        open_query("SELECT nextval('counter') AS x", POSTGRES_URL) as source,
        pytest.raises(SpecError, match="read-only"),
    ):
        read_column(source, make_number_leaf("x"))
