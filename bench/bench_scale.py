"""Many tensors, many ranks and many bytes, each at a tenth of its size and in full."""

import json
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import MEMORY_TARGET, RETENSOR, ROUNDS, Bench, Command, size_of
from safetensors.numpy import save_file

TENSORS, RANKS, GIGABYTES, DESCRIPTORS = 500_000, 1024, 20, 128
CATALOG_MEMORY_TARGET = 1 << 30

Shard = dict[str, np.ndarray]
Jobs = dict[str, Command]


def write_folder(folder: Path, count: int, shard: Callable[[int], Shard]) -> Path:
    folder.mkdir()
    weight_map: dict[str, str] = {}
    for i in range(count):
        name, tensors = f"model-{i + 1:05}-of-{count:05}.safetensors", shard(i)
        save_file(tensors, folder / name)
        weight_map |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def write_layout(folder: Path, ranks: int) -> Path:
    path = folder / f"{ranks}.json"
    rules = [
        {"match": "*down_proj*", "split": [None, "tp"]},
        {"match": "*", "split": ["tp"]},
    ]
    path.write_text(json.dumps({"mesh": {"tp": ranks}, "tensors": rules}))
    return path


def convert(source: Path, destination: Path, *options: str | Path) -> Command:
    return [RETENSOR, "convert", source, destination, "--no-sync", "--quiet", *options]


def layer(index: int, experts: int, weight: np.ndarray) -> Shard:
    return {
        f"model.layers.{index}.mlp.experts.{expert}.{name}_proj.weight": weight
        for expert in range(experts)
        for name in ("up", "down")
    }


def many_tensors(folder: Path, out: Path, count: int) -> Jobs:
    weight = np.random.default_rng(0).random((16, 16), np.float32)
    model = write_folder(folder / "model", count // 5000, lambda i: layer(i, 2500, weight))
    ranks, four, two = folder / "ranks", write_layout(folder, 4), write_layout(folder, 2)
    subprocess.run(convert(model, ranks, "--layout", four), check=True)
    return {
        "cast": convert(model, out, "--dtype", "bf16"),
        "split to 4 ranks": convert(model, out, "--layout", four),
        "reshard 4 ranks to 2": convert(ranks, out, "--layout", two),
    }


def many_ranks(folder: Path, out: Path, count: int) -> Jobs:
    """Each rank holds 1 MiB of 64 tensors, half of them split by columns."""
    weight = np.random.default_rng(0).random(count * 4096, np.float32)
    tensors = {
        name: weight.reshape((4, -1) if "down" in name else (-1, 1024))
        for name in layer(0, 32, weight)
    }
    model = write_folder(folder / "model", 1, lambda _: tensors)
    ranks, layout = folder / "ranks", write_layout(folder, count)
    subprocess.run(convert(model, ranks, "--layout", layout), check=True)
    limited = ["prlimit", f"--nofile={DESCRIPTORS}"]
    return {
        "written": [*limited, *convert(model, out, "--layout", layout)],
        "merged": [*limited, *convert(ranks, out)],
    }


def many_bytes(folder: Path, out: Path, gigabytes: int) -> Jobs:
    weight = np.random.default_rng(0).random((5000, 10000), np.float32)
    model = write_folder(folder / "model", gigabytes // 2, lambda i: layer(i, 5, weight))
    return {"split to 4 ranks": convert(model, out, "--layout", write_layout(folder, 4))}


def evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def prepared(bench: Bench, prepare: Callable[[Path, Path, int], Jobs], size: int) -> Jobs:
    folder = bench.scratch / str(size)
    folder.mkdir()
    return prepare(folder, bench.out / "model", size)


def grow(bench: Bench, unit: str, full: int, prepare: Callable[[Path, Path, int], Jobs]) -> None:
    tenth = full // 10
    small, large = prepared(bench, prepare, tenth), prepared(bench, prepare, full)
    for name in large:
        bench.compare(
            f"{full} {unit}, {name}",
            large[name],
            f"{tenth} {unit}",
            small[name],
            round(full / tenth, 2),
            MEMORY_TARGET if unit == "GB" else CATALOG_MEMORY_TARGET,
            round_count=min(ROUNDS, 3),
        )


def cold(bench: Bench, gigabytes: int) -> None:
    source = bench.scratch / str(gigabytes) / "model"
    copy: Command = ["sh", "-c", 'cp -r --reflink=never "$@" && sync', "sh", source, bench.out]
    ours: Command = [
        RETENSOR,
        "convert",
        source,
        bench.out / "ranks",
        "--layout",
        source.parent / "4.json",
    ]
    name = f"{size_of(source) / 1e9:.0f} GB, split, cold cache, synced"
    bench.compare(name, ours, "cp + sync", copy, 1.1, prepare=lambda: evict(source), round_count=1)


def run(bench: Bench) -> None:
    grow(bench, "tensors", TENSORS, many_tensors)
    grow(bench, "ranks", RANKS, many_ranks)
    for folder in bench.scratch.iterdir():
        shutil.rmtree(folder)
    if shutil.disk_usage(bench.scratch).free < 2.3 * GIGABYTES * 1e9:
        print(f"skipped: {GIGABYTES} GB needs over twice that free; set BENCH_DIR to a larger disk")
        return
    grow(bench, "GB", GIGABYTES, many_bytes)
    cold(bench, GIGABYTES // 10)
    cold(bench, GIGABYTES)
