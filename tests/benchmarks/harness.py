"""Time bayesspec and a peer in alternating runs."""

import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

BAYESSPEC = [str(Path(sys.executable).with_name("bayesspec"))]
PYTHON = [sys.executable]
PEERS = Path(__file__).parent / "peers"
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


@dataclass
class Timing:
    seconds: float
    megabytes: float | None = None


@dataclass
class BenchmarkRow:
    """A row of the results table. `goal` is the minimum ratio of the peer's time to bayesspec's."""

    job: str
    timing: Timing
    peer: str
    peer_timing: Timing
    goal: float | None = None

    def __str__(self):
        def format_timing(timing):
            return f"{timing.seconds:.3g} s" + (f", {timing.megabytes:,.0f} MB" if timing.megabytes else "")

        ratio = self.peer_timing.seconds / self.timing.seconds
        goal = f"{self.goal:.3g}" if self.goal else ""
        fields = [
            self.job,
            format_timing(self.timing),
            self.peer,
            format_timing(self.peer_timing),
            f"{ratio:.3g}",
            goal,
        ]
        return f"| {' | '.join(fields)} |"


def make_process_job(*command, cwd=None):
    """Return a function that runs `command` in the directory `cwd`, and returns its peak memory."""

    def job():
        child = subprocess.Popen(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            raise RuntimeError(f"{command} exited with {child.returncode}")
        return Timing(0.0, usage.ru_maxrss / 1024)

    return job


def time_jobs(*jobs, repeats=5, warm_up=True):
    """Return the median time of each function in `jobs` over `repeats` runs, after one more if `warm_up` is set."""
    timings_by_job = [[] for _ in jobs]
    for _ in range(repeats + warm_up):
        for job, timings in zip(jobs, timings_by_job, strict=True):
            start = time.perf_counter()
            result = job()
            timings.append(
                Timing(time.perf_counter() - start, result.megabytes if isinstance(result, Timing) else None)
            )
    return [
        Timing(statistics.median(run.seconds for run in timings[warm_up:]), timings[-1].megabytes)
        for timings in timings_by_job
    ]
