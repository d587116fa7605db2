"""Any spec and any table give a report or a `BayesspecError`, with no other exception, no warning and no hang.

FUZZ_EXAMPLES=2000 pytest tests/robustness/test_fuzz.py tries that many new inputs of each kind, with every engine.
"""

import os
from random import Random

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from robustness.random_specs import generate_csv, generate_spec, mutate_text, replace_data_with_file
from robustness.spec_runner import run_or_capture_error

from bayesspec import Report, SpecError
from bayesspec.data import files
from bayesspec.errors import SourceDocument
from bayesspec.language import convert_spec_format

IS_FULL_RUN = "FUZZ_EXAMPLES" in os.environ
fuzz_settings = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 40)),
    derandomize=not IS_FULL_RUN,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
random_generators = st.integers(0, 2**32).map(Random)


def generate_test_spec(random):
    """Generate a spec. Numerical engines may take seconds, so the default run allows only the exact engine."""
    return generate_spec(random) + ("" if IS_FULL_RUN else "set engine = exact\n")


def convert_to_yaml(spec):
    try:
        return convert_spec_format(SourceDocument("spec.bayes", spec))
    except SpecError:
        return spec


def test_generate_spec_often_produces_report():
    results = [run_or_capture_error(generate_test_spec(Random(seed))) for seed in range(60)]
    assert sum(isinstance(result, Report) for result in results) >= 8


@fuzz_settings
@given(random_generators)
def test_random_spec_succeeds_in_both_formats_or_neither(random):
    spec = generate_test_spec(random)
    bayes_result = run_or_capture_error(spec)
    yaml_result = run_or_capture_error(convert_to_yaml(spec))
    assert isinstance(bayes_result, Report) == isinstance(yaml_result, Report), spec


@fuzz_settings
@given(random_generators, st.sampled_from([str, convert_to_yaml]))
def test_mutated_spec_returns_report_or_spec_error(random, convert_format):
    assert run_or_capture_error(mutate_text(random, convert_format(generate_test_spec(random)))) is not None


@fuzz_settings
@given(random=random_generators)
def test_mutated_csv_in_python_and_duckdb_gives_same_outcome(tmp_path, random):
    path = tmp_path / "table.csv"
    path.write_bytes(generate_csv(random))
    spec = replace_data_with_file(generate_test_spec(random), path.as_posix())
    python_result = run_or_capture_error(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "SMALL_FILE_THRESHOLD_BYTES", 0)
        duckdb_result = run_or_capture_error(spec)
    assert isinstance(python_result, Report) == isinstance(duckdb_result, Report), (
        spec,
        path.read_bytes(),
        python_result,
        duckdb_result,
    )
    if isinstance(python_result, Report):
        assert python_result.rows == duckdb_result.rows
