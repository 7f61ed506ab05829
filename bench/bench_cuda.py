"""The CUDA back end beside PyTorch, on GPU 0. Each time runs until the GPU is idle."""

import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from harness import RETENSOR, ROUNDS, Bench
from models import llama_weights
from safetensors.torch import load_file, save_file

PROGRAM = RETENSOR.parent / "bench" / "time_cuda"
SKIPPED = 77

# The program's name for a case: ours, and its peer's.
CASES = {
    "move": ("move to the GPU", "module.cuda()"),
    "load": ("load to the GPU", 'load_file(device="cuda")'),
    "convert": ("convert to bf16 there", "module.bfloat16()"),
    "gather": ("gather", "torch.cat"),
    "gather_bf16": ("gather as bf16", "torch.cat and copy_"),
}

Samples = Iterator[tuple[str, float]]


def reason_to_skip() -> str | None:
    if not PROGRAM.exists():
        return "built with no working nvcc"
    done = subprocess.run([PROGRAM, "", "0"], capture_output=True, text=True)
    if done.returncode == SKIPPED:
        return done.stderr.strip()
    return None if torch.cuda.is_available() else "this PyTorch cannot use the GPU"


def our_samples(path: Path) -> Samples:
    for line in subprocess.check_output([PROGRAM, path, str(ROUNDS + 1)], text=True).splitlines():
        case, seconds = line.split()
        yield case, float(seconds)


def timed(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    kept = work()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    del kept
    return seconds


def module_samples(path: Path) -> Samples:
    # A model is loaded once, so neither side finds its memory waiting in a cache.
    torch.cuda.empty_cache()
    yield "load", timed(lambda: load_file(path, device="cuda"))
    torch.cuda.empty_cache()
    module = torch.nn.ParameterList([tensor.clone() for tensor in load_file(path).values()])
    yield "move", timed(module.cuda)
    yield "convert", timed(module.bfloat16)


def peer_samples(path: Path) -> Samples:
    for _ in range(ROUNDS + 1):
        yield from module_samples(path)
    parts = [tensor.view(-1) for tensor in load_file(path, device="cuda").values()]
    vector = torch.cat(parts)
    narrow = vector.bfloat16()
    for _ in range(ROUNDS + 1):
        yield "gather", timed(lambda: torch.cat(parts, out=vector))
        yield "gather_bf16", timed(lambda: narrow.copy_(torch.cat(parts, out=vector)))


def medians(samples: Samples) -> dict[str, float]:
    """Each case's first round warms up."""
    rounds = defaultdict(list)
    for case, seconds in samples:
        rounds[case].append(seconds)
    return {case: statistics.median(seconds[1:]) for case, seconds in rounds.items()}


def compare(bench: Bench, label: str, weights: dict[str, torch.Tensor]) -> None:
    path = bench.scratch / "model.safetensors"
    save_file(weights, path)
    ours, theirs = medians(our_samples(path)), medians(peer_samples(path))
    for case, (name, peer) in CASES.items():
        bench.report(f"{name}, {label}", ours[case], peer, theirs[case], 1.0)


def run(bench: Bench) -> None:
    if reason := reason_to_skip():
        print(f"skipped: {reason}")
        return
    print(torch.cuda.get_device_name(0))
    compare(bench, "1.1 GB Llama", llama_weights())
    compare(bench, "10,000 x 256", {f"p{i}": torch.rand(256) for i in range(10_000)})
