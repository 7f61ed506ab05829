"""Live resharding from FSDP2's rows in f32 to a TP layout in bf16, on gloo over loopback."""

import fnmatch
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness import RETENSOR, ROUNDS, Bench
from models import ROWS_AND_COLUMNS, llama_weights
from runs import run_ranks

sys.path.insert(0, str(RETENSOR.parent / "python"))
from retensor.distributed import Resharder

LAYERS = 2
Slices = dict[str, torch.Tensor]


def split_dim(name: str) -> int | None:
    rules: Any = ROWS_AND_COLUMNS
    splits = [rule["split"] for rule in rules if fnmatch.fnmatch(name, rule["match"])]
    return splits[0].index("tp") if splits else None


def tp_slice(name: str, whole: torch.Tensor, tp: int) -> torch.Tensor:
    dim = split_dim(name)
    return whole if dim is None else whole.chunk(tp, dim)[dist.get_rank() % tp]


def bytes_missing(name: str, shape: torch.Size, tp: int) -> int:
    """In bf16, of the elements that this rank wants and does not have."""
    missing = torch.ones(shape, dtype=torch.bool)
    missing.chunk(dist.get_world_size())[dist.get_rank()].fill_(False)
    return 2 * int(tp_slice(name, missing, tp).count_nonzero())


def bytes_written() -> int:
    """By this process, as the kernel counts them. That takes in gloo's own headers."""
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["wchar"])


def summed(number: int) -> int:
    total = torch.tensor(number)
    dist.all_reduce(total)
    return int(total)


def timed(work: Callable[[], object]) -> tuple[float, int]:
    dist.barrier()
    started, written = time.perf_counter(), bytes_written()
    work()
    dist.barrier()
    return time.perf_counter() - started, summed(bytes_written() - written)


def sharded_model() -> Slices:
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    weights = llama_weights(LAYERS)
    model = torch.nn.Module()
    model.weights = torch.nn.ParameterList(map(torch.nn.Parameter, weights.values()))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return dict(zip(weights, model.state_dict().values(), strict=True))


def measure(tp: int, results: Path) -> None:
    state = sharded_model()
    layout = {"mesh": {"dp": dist.get_world_size() // tp, "tp": tp}, "tensors": ROWS_AND_COLUMNS}
    planning, _ = timed(lambda: Resharder(state, layout=layout, dtype=torch.bfloat16))
    plan = Resharder(state, layout=layout, dtype=torch.bfloat16)
    theirs = {name: torch.empty_like(tensor) for name, tensor in plan.run().items()}

    def gather(dtype: torch.dtype) -> None:
        for name, tensor in state.items():
            theirs[name].copy_(tp_slice(name, tensor.to(dtype).full_tensor(), tp))

    ways: dict[str, Callable[[], object]] = {
        "ours": plan.run,
        "gather": lambda: gather(torch.float32),
        "cast first": lambda: gather(torch.bfloat16),
    }
    rounds = [{name: timed(way) for name, way in ways.items()} for _ in range(ROUNDS + 1)][1:]
    if not all(torch.equal(tensor, theirs[name]) for name, tensor in plan.run().items()):
        raise RuntimeError("the slices differ from DTensor's")
    figures = {
        "seconds": {name: statistics.median(each[name][0] for each in rounds) for name in ways},
        "written": {name: max(each[name][1] for each in rounds) for name in ways},
        "needed": summed(sum(bytes_missing(name, t.shape, tp) for name, t in state.items())),
        "reported": summed(plan.bytes_sent),
        "model": sum(4 * tensor.numel() for tensor in state.values()),
        "buffers": plan.buffer_size,
        "planning": planning,
    }
    if dist.get_rank() == 0:
        results.write_text(json.dumps(figures))


def run(bench: Bench) -> None:
    for world, tp in (2, 2), (4, 4), (4, 2):
        results = bench.scratch / "figures.json"
        run_ranks(world, "bench_live.measure", tp, results)
        figures = json.loads(results.read_text())
        seconds, written, needed = figures["seconds"], figures["written"], figures["needed"]
        name = f"FSDP2 on {world} ranks to dp={world // tp}, tp={tp} in bf16"
        bench.report(name, seconds["ours"], "full_tensor()", seconds["gather"], 0.5)
        # Fewer than must move would mean that the kernel's count has missed some.
        is_met = needed <= written["ours"] <= 1.05 * needed
        if not is_met:
            bench.misses.append(f"{name} (bytes)")
        print(
            f"    sent {written['ours'] / 1e6:.2f} MB = {written['ours'] / needed:.4f} x the "
            f"{needed / 1e6:.2f} MB that must move  target 1.05  {'ok' if is_met else 'MISS'}\n"
            f"    model {figures['model'] / 1e6:.0f} MB, "
            f"bytes_sent {figures['reported'] / 1e6:.2f} MB, "
            f"buffers {figures['buffers'] / 2**20:.1f} MiB a rank, "
            f"planning {figures['planning']:.3f} s\n"
            f"    full_tensor() sent {written['gather'] / 1e6:.0f} MB; with the cast first, "
            f"{written['cast first'] / 1e6:.0f} MB in {seconds['cast first']:.3f} s "
            f"({seconds['cast first'] / seconds['ours']:.1f} x ours)",
            flush=True,
        )
