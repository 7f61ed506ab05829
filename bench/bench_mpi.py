"""retensor-mpi on one machine: how much of the source each rank reads, as the kernel counts it."""

import json
import statistics
import subprocess
from pathlib import Path

import torch
from harness import RETENSOR, ROOT, ROUNDS, Bench, Command, size_of
from safetensors.torch import save_file

MPIRUN = ROOT / "tests" / "mpi" / "mpirun.sh"
RETENSOR_MPI = RETENSOR.parent / "retensor-mpi"
MEASURE = RETENSOR.parent / "bench" / "measure"
FILES = 20
SHARE_TARGET = 1.3


def write_layout(path: Path, ranks: int, split: list[str | None]) -> Path:
    path.write_text(json.dumps({"mesh": {"n": ranks}, "tensors": [{"match": "*", "split": split}]}))
    return path


def report_reads(bench: Bench, name: str, ranks: int, size: int, job: Command) -> None:
    """A rank's count includes the headers of all files, and what MPI reads when it starts."""
    output = bench.timed([MPIRUN, "-n", str(ranks), MEASURE, RETENSOR_MPI, *job]).output
    peaks, reads = zip(*(map(int, line.split()) for line in output.splitlines()), strict=True)
    if len(reads) != ranks or sum(reads) < size:
        raise RuntimeError(f"{name}: the counts of {ranks} ranks do not cover the source: {reads}")
    share = max(reads) * ranks / size
    if share > SHARE_TARGET:
        bench.misses.append(f"{name}, {ranks} ranks")
    print(
        f"{name + f', {ranks} ranks':<44} most read {max(reads) / 1e6:6.1f} MB = {share:.3f}/N"
        f"  target {SHARE_TARGET}/N  {'ok' if share <= SHARE_TARGET else 'MISS'}"
        f"  (all {sum(reads) / size:.3f} x, peak {max(peaks) / 2**20:.0f} MiB)",
        flush=True,
    )


def report_time(bench: Bench, job: Command) -> None:
    commands: list[Command] = [
        [RETENSOR, *job],
        [MPIRUN, "-n", "2", RETENSOR_MPI, *job, "--threads", "1"],
        [MPIRUN, "-n", "2", RETENSOR_MPI, "--version"],
    ]
    rounds = [[bench.timed(command).seconds for command in commands] for _ in range(ROUNDS)]
    alone, together, start = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"    2 ranks of 1 thread: {together:.3f} s = {together / alone:.2f} x one process"
        f" ({alone:.3f} s); a job that does nothing takes {start:.3f} s",
        flush=True,
    )


def run(bench: Bench) -> None:
    model = bench.scratch / "model.safetensors"
    torch.manual_seed(0)
    save_file({f"layers.{i}.weight": torch.rand(320, 20480) for i in range(2 * FILES)}, model)
    rows = write_layout(bench.scratch / "rows.json", 8, ["n"])
    columns = write_layout(bench.scratch / "columns.json", FILES, [None, "n"])
    ranks, ckpt = bench.scratch / "ranks", bench.scratch / "model.ckpt"
    for path, option in [(ranks, f"--layout={rows}"), (ckpt, "--to=mindspore")]:
        subprocess.run([RETENSOR, "convert", model, path, option, "--quiet"], check=True)
    size = size_of(model)
    print(f"source: {size / 1e6:.1f} MB, to {FILES} files")

    jobs: list[tuple[str, Path, Command]] = [
        ("one file to a bf16 hub", model, ["--dtype", "bf16", "--max-file-size", "27MB"]),
        ("8 row ranks to column ranks", ranks, ["--layout", columns]),
        ("one .ckpt and its one CRC to columns", ckpt, ["--layout", columns]),
    ]
    for name, source, options in jobs:
        job: Command = ["convert", source, bench.out / "result", *options, "--no-sync"]
        for rank_count in (2, 3, 5):
            report_reads(bench, name, rank_count, size, job)
        report_time(bench, job)
