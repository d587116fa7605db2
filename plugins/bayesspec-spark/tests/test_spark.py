"""Run `SourceBattery` on Spark in local mode."""

from importlib.metadata import entry_points
from pathlib import Path

import pytest
from data.source_battery import SourceBattery
from inference.conjugate.local_spark import local_spark

import bayesspec
from bayesspec.plugin import Request, SpecError


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    with local_spark(tmp_path_factory.mktemp("warehouse")) as session:
        yield session


def open_table(*arguments):
    (kind,) = entry_points(group="bayesspec")["spark"].load().bayesspec_sources()
    return kind.open(Request(arguments, {}, frozenset(), Path()))


class TestSpark(SourceBattery):
    @pytest.fixture
    def load_source(self, spark, request):
        def load_source(**columns):
            spark.createDataFrame(list(zip(*columns.values(), strict=True)), list(columns)).createOrReplaceTempView("t")
            source = open_table("t")
            request.addfinalizer(source.close)
            return source

        return load_source


@pytest.mark.parametrize("arguments", [["csv.`visits.csv`"], ["SELECT 1"], ["t", "SELECT 1"], [1.0], []])
def test_argument_other_than_table_name_raises_error(arguments):
    with pytest.raises(SpecError, match="name of one table"):
        open_table(*arguments)


@pytest.mark.parametrize("name", ["absent", "csv.absent"])
def test_name_missing_from_catalog_raises_error(spark, name):
    with pytest.raises(SpecError, match="no table or view"):
        open_table(name)


def test_spec_on_view_gives_expected_posterior(spark):
    spark.createDataFrame([("A", 1), ("A", 0), ("B", 1), ("B", 1)], ["arm", "won"]).createOrReplaceTempView("visits")
    report = bayesspec.run("""
        data visits = spark("visits")
        prior rate[arm] ~ Beta(1, 1)
        likelihood won ~ Bernoulli(rate[arm])
        query rates = mean(rate)
    """)
    assert report["rates"]["value"] == pytest.approx([2 / 4, 3 / 4])
