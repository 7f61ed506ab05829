"""Runs every benchmark, or those named: `run.py convert kernels`."""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import RETENSOR, Bench


def run_program(bench: Bench, name: str) -> None:
    """A C benchmark prints: name, our seconds, the floor's name, its seconds, the target."""
    output = subprocess.check_output([RETENSOR.parent / "bench" / name], text=True)
    for line in output.splitlines():
        case, ours, floor_name, floor, target = line.split("\t")
        bench.report(case, float(ours), floor_name, float(floor), float(target))


def main() -> int:
    sources = {
        path.stem.removeprefix("bench_"): path for path in Path(__file__).parent.glob("bench_*")
    }
    misses: list[str] = []
    for name in sys.argv[1:] or sorted(sources):
        if name not in sources:
            sys.exit(f"no benchmark '{name}'; there are: {', '.join(sorted(sources))}")
        print(f"\n== {name}", flush=True)
        # Beside the build, since /tmp is often memory and not a disk.
        with tempfile.TemporaryDirectory(
            dir=os.environ.get("BENCH_DIR", RETENSOR.parent)
        ) as scratch:
            bench = Bench(Path(scratch), misses)
            if sources[name].suffix == ".c":
                run_program(bench, sources[name].stem)
            else:
                importlib.import_module(sources[name].stem).run(bench)
    print("\nMissed: " + "; ".join(misses) if misses else "\nNo target was missed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
