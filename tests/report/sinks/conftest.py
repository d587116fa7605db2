import pytest
from report.sinks.samples import ALL_QUERIES_SPEC, GROUPED_SPEC

import bayesspec
from bayesspec.report.sinks import bayesspec_sinks


@pytest.fixture(scope="session")
def report():
    return bayesspec.run(ALL_QUERIES_SPEC)


@pytest.fixture(scope="session")
def grouped_report():
    return bayesspec.run(GROUPED_SPEC)


@pytest.fixture(scope="session")
def sinks():
    return {sink.name: sink for sink in bayesspec_sinks()}
