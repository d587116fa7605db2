"""Checks random specs against the oracle: `python tests/oracle/sweep.py 0 5000`, or with one seed to see its spec."""

import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from oracle import joint
from oracle.case import format_bayes
from oracle.compare import Comparison, build_queries
from oracle.generate import generate_case
from oracle.grid import UnresolvedError
from oracle.invariants import INVARIANTS, iterate_differences

TIMEOUT_SECONDS = 10


def check_seed(seed, directory, counts):
    """The faults in one seed's spec: against the oracle, and under one of the invariants that apply to it."""
    case = generate_case(seed)
    rng = np.random.default_rng(seed)
    counts["specs"] += 1
    try:
        comparison = Comparison(case).run()
    except UnresolvedError:
        counts["beyond the oracle"] += 1
        return []
    if comparison.report and not comparison.failures:
        comparison.failures = joint.find_failures(comparison, np.random.default_rng(seed))
    counts.update(comparison.counts)
    if comparison.failures or not comparison.report:
        return comparison.failures
    for position in rng.permutation(len(INVARIANTS)):
        invariant = INVARIANTS[position]
        if restated := invariant(case, comparison.queries, rng, directory):
            counts[invariant.__name__] += 1
            return [
                f"{invariant.__name__}: {difference}" for difference in iterate_differences(comparison.report, restated)
            ]
    return []


def _raise_timeout(*_):
    raise TimeoutError(f"more than {TIMEOUT_SECONDS} s of CPU")


def main(first, last=None):
    if last is None:
        print(format_bayes(generate_case(first), build_queries(generate_case(first))))
    counts = Counter()
    signal.signal(signal.SIGVTALRM, _raise_timeout)
    warnings.simplefilter("error", RuntimeWarning)
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(first, last or first + 1):
            signal.setitimer(signal.ITIMER_VIRTUAL, TIMEOUT_SECONDS)
            try:
                failures = check_seed(seed, Path(directory), counts)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)[:-4:-1]
                locations = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
                failures = [f"crash: {type(error).__name__}: {str(error)[:200]} at {locations}"]
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            counts["faulty"] += bool(failures)
            for failure in failures if last is None else failures[:2]:
                print(f"{seed}: {failure}", flush=True)
    print(dict(counts))
    return counts["faulty"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
