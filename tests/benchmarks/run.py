"""Run every benchmark beside its peer, and print the table: python tests/benchmarks/run.py [PART OF A NAME]...

A benchmark is a function `bench_*(directory)` in a file `bench_*.py`, which yields rows. Each gets its own
temporary directory for the data that it generates.
"""

import importlib
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    print("| job | bayesspec | peer | its time | ratio | goal |\n| --- | --- | --- | --- | --- | --- |")
    for path in sorted(Path(__file__).parent.glob("bench_*.py")):
        for name, function in vars(importlib.import_module(path.stem)).items():
            if name.startswith("bench_") and any(word in f"{path.stem} {name}" for word in sys.argv[1:] or [""]):
                with tempfile.TemporaryDirectory() as directory:
                    for row in function(Path(directory)):
                        print(row, flush=True)
