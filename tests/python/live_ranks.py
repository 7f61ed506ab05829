"""What each gloo rank does in the tests of live resharding."""

import contextlib
import itertools
import math
import os
import random
import signal
import time
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import retensor
import torch
import torch.distributed as dist
from retensor.distributed import Resharder, reshard, save
from retensor.distributed._group import Group
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard


def assert_equal(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert torch.equal(got, wanted), (got, wanted)


def split(ranks, dim=0, **rule):
    return {
        "mesh": {"x": ranks},
        "tensors": [{"match": "*", "split": [None] * dim + ["x"], **rule}],
    }


def chunk(indices, parts, part):
    size = math.ceil(len(indices) / parts)
    return indices[part * size : (part + 1) * size]


def part_of_section(indices, parts, part, unit=None, pad_to=None):
    while pad_to and (len(indices) % pad_to or len(indices) % (parts * (unit or 1))):
        indices = np.append(indices, -1)
    if not unit:
        return chunk(indices, parts, part)
    units = indices.reshape(-1, unit)
    return np.split(np.repeat(units, max(parts // len(units), 1), axis=0), parts)[part].ravel()


def numpy_slice(array, layout, name, rank, padding=0):
    """What `rank` holds by docs/layout.md, or None."""
    mesh = layout["mesh"]
    at = dict(zip(mesh, np.unravel_index(rank, list(mesh.values())), strict=True))
    rule = next((rule for rule in layout["tensors"] if rule["match"] == name), {})
    if any(at[axis] != stage for axis, stage in rule.get("stage", {}).items()):
        return None
    for dim, axes in enumerate(rule.get("split", [])):
        indices = np.arange(array.shape[dim])
        if axes and "sections" in rule:
            sections = np.split(indices, np.cumsum(rule["sections"])[:-1])
            how = mesh[axes[0]], at[axes[0]], rule.get("unit"), rule.get("pad_to")
            indices = np.concatenate([part_of_section(section, *how) for section in sections])
        else:
            for axis in axes or []:
                indices = chunk(indices, mesh[axis], at[axis])
        beyond = np.full([*array.shape[:dim], 1, *array.shape[dim + 1 :]], padding, array.dtype)
        array = np.concatenate([array, beyond], dim).take(indices, dim)
    return array


def random_rule(rng, name, shape, mesh):
    if name == "fused" and mesh["b"] in (1, 2, 4):
        structure = rng.choice([{"unit": 2}, {"pad_to": 5}, {"unit": 2, "pad_to": 3}, {}])
        return {"match": name, "split": [["b"]], "sections": [8, 2, 4], **structure}
    rule = {"match": name, "split": [[] for _ in shape]}
    for axis in rng.sample(list(mesh), 2):
        choice = rng.randrange(len(shape) + 2)
        if choice < len(shape):
            rule["split"][choice].append(axis)
        elif choice == len(shape) and "stage" not in rule:
            rule["stage"] = {axis: rng.randrange(mesh[axis])}
    return rule | {"split": [axes or None for axes in rule["split"]]}


def random_side(rng, whole):
    world = dist.get_world_size()
    sizes = [(a, b) for a in range(1, 6) for b in range(1, 6) if a * b <= world]
    mesh = dict(zip("ab", rng.choice(sizes), strict=True))
    rules = [random_rule(rng, name, array.shape, mesh) for name, array in whole.items()]
    return {"mesh": mesh, "tensors": rules}, rng.sample(range(world), mesh["a"] * mesh["b"])


def slices_of(whole, layout, ranks, padding=0):
    if dist.get_rank() not in ranks:
        return {}
    place = ranks.index(dist.get_rank())
    held = {name: numpy_slice(array, layout, name, place, padding) for name, array in whole.items()}
    return {name: array for name, array in held.items() if array is not None}


def bytes_needed(whole, source, destination, dtype):
    """Those of the elements that this rank wants and does not have, in the narrower dtype."""
    numbers = {name: np.arange(array.size).reshape(array.shape) for name, array in whole.items()}
    held, wanted = (slices_of(numbers, *side, padding=-1) for side in (source, destination))
    total = 0
    for name, elements in wanted.items():
        width = whole[name].itemsize
        if dtype and name != "steps":
            width = min(width, np.dtype(dtype).itemsize)
        total += width * len(np.setdiff1d(elements[elements >= 0], held.get(name, [])))
    return total


@contextlib.contextmanager
def counting_sends():
    sizes, exchange = [], Group._exchange

    def counted(self, sends, receives):
        sizes.append([len(memory) for _, memory in sends])
        exchange(self, sends, receives)

    with mock.patch.object(Group, "_exchange", counted):
        yield sizes


def summed(*numbers):
    totals = torch.tensor(numbers)
    dist.all_reduce(totals)
    return totals.tolist()


def layouts_match_numpy(trials):
    rng, values = random.Random(dist.get_world_size()), np.random.default_rng(0)
    for _ in range(trials):
        shapes = {"fused": (14, 3), "scalar": (), "empty": (3, 0), "steps": (rng.randint(1, 9),)}
        shapes |= {f"w{n}": [rng.randint(1, 13) for _ in range(n)] for n in (1, 2, 3)}
        kinds = {name: rng.choice(["f4", "f2", ml_dtypes.bfloat16]) for name in shapes}
        kinds["steps"] = "i8"
        whole = {n: np.array(values.normal(0, 99, s)).astype(kinds[n]) for n, s in shapes.items()}
        source, destination = random_side(rng, whole), random_side(rng, whole)
        dtype = rng.choice([None, ml_dtypes.bfloat16, np.float16, np.float32])
        local = {n: a.copy("F" if n == "w3" else "C") for n, a in slices_of(whole, *source).items()}
        plan = Resharder(
            local,
            source[0],
            destination[0],
            dtype,
            src_ranks=source[1],
            ranks=destination[1],
            bucket_size=rng.choice([256, 1000, None]),
        )
        for tensor in plan.run().values():
            tensor.fill_(1)  # Padding too is written each time.
        got = plan.run()

        cast = {n: a.astype(dtype) if dtype and n != "steps" else a for n, a in whole.items()}
        wanted = slices_of(cast, *destination)
        assert got.keys() == wanted.keys()
        for name, array in wanted.items():
            assert got[name].shape == array.shape
            assert str(got[name].dtype) == f"torch.{array.dtype}"
            assert got[name].flatten().view(torch.uint8).numpy().tobytes() == array.tobytes()
        assert plan.bytes_received == bytes_needed(whole, source, destination, dtype)
        sent, received = summed(plan.bytes_sent, plan.bytes_received)
        assert sent == received


def buckets_bound_the_messages():
    world, rank = dist.get_world_size(), dist.get_rank()
    whole = torch.randn(60 * world, 50 * world, generator=torch.Generator().manual_seed(0))
    with counting_sends() as sizes:
        plan = Resharder(
            {"w": whole.chunk(world)[rank]}, split(world), split(world, 1), "bf16", bucket_size=2000
        )
        sizes.clear()
        assert_equal(plan.run()["w"], whole.bfloat16().chunk(world, 1)[rank])
    assert plan.bytes_sent == 2 * 60 * 50 * (world - 1)
    assert plan.bytes_sent < sum(map(sum, sizes)) < 1.05 * plan.bytes_sent
    assert max(map(sum, sizes)) <= 2000
    assert plan.buffer_size <= 2 * 2000 + 160 * world


def dtensors_match_redistribution():
    torch.manual_seed(0)
    whole = {"even": torch.randn(8, 4), "uneven": torch.randn(7, 3), "tiny": torch.randn(1, 1)}
    grid = init_device_mesh("cpu", (2, 2))
    forms = [
        (grid, [Shard(0), Replicate()]),
        (grid, [Shard(1), Shard(0)]),
        (grid, [Shard(0), Shard(0)]),
        (grid, [_StridedShard(0, split_factor=2), Shard(0)]),
        (grid, [_StridedShard(0, split_factor=2), Replicate()]),
        (DeviceMesh("cpu", [1, 2, 3]), [Shard(1)]),
        (DeviceMesh("cpu", [0]), [Replicate()]),
    ]

    def spread(form, dtype):
        return {
            name: distribute_tensor(tensor.to(dtype, copy=True), *form, src_data_rank=None)
            for name, tensor in whole.items()
        }

    for source, destination in itertools.product(forms, forms):
        wanted, out = spread(destination, torch.bfloat16), spread(destination, torch.bfloat16)
        for tensor in out.values():
            tensor.to_local().zero_()
        got = reshard(spread(source, torch.float32), out=out)
        for name in whole:
            assert got[name] is out[name]
            assert_equal(got[name].to_local(), wanted[name].to_local())

    partial = distribute_tensor(whole["even"], grid, [Shard(0), Shard(1)]).sum()
    with pytest.raises(NotImplementedError, match=r"tensors\['w'\] has the placement"):
        reshard({"w": partial}, layout=split(4))
    with pytest.raises(TypeError, match="DTensors say where they lie"):
        reshard(spread(forms[0], torch.float32), split(4), split(4))


def a_trainer_feeds_a_server():
    """FSDP2 over TP on four ranks, to plain TP on three, after each step."""

    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 5), nn.LayerNorm(5))

    def styles():
        return {"0": ColwiseParallel(), "2": RowwiseParallel()}

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    trainer = fully_shard(parallelize_module(make(), mesh["tp"], styles()), mesh=mesh["dp"])
    assert isinstance(trainer[0].weight.placements[0], _StridedShard)
    serving, server = DeviceMesh("cpu", [1, 2, 3]), None
    if dist.get_rank():
        server = parallelize_module(make().bfloat16(), serving, styles(), src_data_rank=None)
    out = dict(server.named_parameters()) if server else {}
    plan = Resharder(dict(trainer.named_parameters()), out=out)
    optimizer = torch.optim.SGD(trainer.parameters(), lr=0.5, foreach=False)
    for _ in range(2):
        trainer(torch.ones(2, 6)).pow(3).sum().backward()
        optimizer.step()
        versions = [tensor._version for tensor in out.values()]
        plan.run()
        assert all(t._version > v for t, v in zip(out.values(), versions, strict=True))
        for name, parameter in trainer.named_parameters():
            wanted = parameter.full_tensor().bfloat16()
            if server:
                got = out[name]
                assert_equal(got.full_tensor() if hasattr(got, "placements") else got, wanted)
        assert not torch.equal(trainer[0].weight.full_tensor(), make()[0].weight)


def rows(world, dtype=torch.float32):
    return (
        torch.arange(4.0 * world * world)
        .view(2 * world, -1)
        .chunk(world)[dist.get_rank()]
        .to(dtype)
    )


def disagreements_are_errors():
    world = dist.get_world_size()
    odd, last = dist.get_rank() == world - 1, f"rank {world - 1}"
    columns = torch.empty(2 * world, 2)
    usual = {"tensors": {"w": rows(world)}, "src_layout": split(world), "layout": split(world, 1)}

    def refused(words, kind=ValueError, everywhere=(), **change):
        with pytest.raises(kind, match=words):
            Resharder(**usual | dict(everywhere) | (change if odd else {}))

    refused(f"{last}: it disagrees .* the source's layout", src_layout=split(world, 1))
    refused(f"{last}: it disagrees .* the destination's layout", layout=split(world))
    refused("the destination's layout", layout=split(world, 1, unit=2))
    refused("the destination's layout", layout=None)
    refused("which ranks the destination has", ranks=reversed(range(world)))
    refused(f"{last}: it disagrees .* the dtype", dtype="bf16")
    refused("keep their dtype", everywhere={"dtype": "bf16"}, keep_dtype="w")
    refused("the size of a bucket", bucket_size="1MiB")
    refused(f"{last}: tensor 'w' is missing, although rank 0", tensors={"v": rows(world)})
    refused(f"{last}: tensor 'w'.* as F16, another as F32", tensors={"w": rows(world).half()})
    refused(f"{last}: tensor 'w'.* holds shape", tensors={"w": rows(world)[:, 1:]})
    refused(f"{last}: the destination lacks tensor 'w'", out={})
    refused("tensor 'ww', but no rank's source", out={"w": columns, "ww": columns.clone()})
    refused(r"holds shape \[2, \d+\], but its part", out={"w": columns.t()[:, :3]})
    refused("to arrive as BF16, but .* F32", everywhere={"dtype": "bf16"}, out={"w": columns})
    refused(
        "is F32 on rank 0, but F16", everywhere={"out": {"w": columns}}, out={"w": columns.half()}
    )
    refused("'w'", out={"w": torch.empty(2).expand(2 * world, 2)})
    refused("is not one of the layout's", everywhere={"src_layout": split(world - 1)})
    refused("but no rank's destination", everywhere={"layout": None})
    typo = {"mesh": {"x": world}, "tensors": [{"match": "v", "split": ["x"]}]}
    refused("'v' matches no tensor", everywhere={"layout": typo})
    # These fail in Python, before the library hears of them.
    refused("must be a dict of tensors", TypeError, tensors=[rows(world)])
    refused("no option 'bucket'", TypeError, bucket=1)
    refused("byte order", out={"w": columns.numpy().astype(">f4")})
    refused("on meta", tensors={"w": rows(world).to("meta")})
    refused("mesh", layout={"mesh": 3})
    refused("bf17", dtype="bf17")

    mesh = init_device_mesh("cpu", (world,))
    spread = {"w": distribute_tensor(torch.ones(2 * world, 2 * world), mesh, [Shard(0)])}
    refused("has a gap", everywhere={"tensors": spread, "src_layout": None}, tensors={})
    fp8 = {"w": rows(world, torch.float8_e4m3fn), "w_scale": torch.ones(1, 1)}
    refused("is quantised", NotImplementedError, {"tensors": fp8, "dtype": "bf16"})

    plans = [Resharder(**usual), Resharder(**usual, dtype="bf16")]
    with pytest.raises(ValueError, match="runs another plan"):
        plans[odd].run()


def failures_in_a_run_reach_every_rank():
    world, rank = dist.get_world_size(), dist.get_rank()
    weight, interrupt = nn.Parameter(rows(world)), []

    def progress(done, total):
        if interrupt:
            raise KeyboardInterrupt

    arguments = {"w": weight}, split(world), split(world, 1), torch.float16
    plan = Resharder(*arguments, progress=progress)
    wanted = torch.arange(4.0 * world * world).view(2 * world, -1).half().chunk(world, 1)[rank]
    weight.data[0, 0] += 1e6 * (rank == 1)
    with pytest.raises(OverflowError, match=r"rank 1: .*'w'.*`allow_overflow=`"):
        plan.run()
    assert reshard(*arguments, allow_overflow=True)["w"].isinf().any() == (rank == 0)
    weight.data.copy_(rows(world))

    interrupt += [True] * (rank == 1)
    with pytest.raises(KeyboardInterrupt if interrupt else RuntimeError):
        plan.run()
    interrupt.clear()
    assert_equal(plan.run()["w"], wanted)

    if rank == 1:
        weight.data = weight.data.clone()
    with pytest.raises(ValueError, match=r"tensors\['w'\] has moved"):
        plan.run()


def special_tensors():
    world, rank = dist.get_world_size(), dist.get_rank()
    whole = torch.arange(4.0 * world * world).view(2 * world, -1)
    wanted, layouts = whole.chunk(world, 1)[rank], (split(world), split(world, 1))

    tied, local = torch.empty(wanted.shape), rows(world)
    plan = Resharder({"a": local, "b": local}, *layouts, out={"a": tied, "b": tied})
    assert_equal(plan.run()["a"], wanted)
    assert plan.bytes_received == 4 * 4 * (world - 1)

    got = reshard({"a": local, "norm": local}, *layouts, "bf16", keep_dtype="n*")
    assert_equal(got["a"], wanted.bfloat16())
    assert_equal(got["norm"], wanted)

    # A lazy sign is out of the engine's reach, so this takes the way of a GPU's tensors.
    out = torch._neg_view(torch.empty(wanted.shape))
    plan = Resharder({"w": torch._neg_view(local)}, *layouts, out={"w": out})
    for scale in (2, 4):
        local *= 2
        assert_equal(plan.run()["w"], -scale * wanted)

    with torch.inference_mode():
        assert_equal(reshard({"w": rows(world)}, *layouts)["w"], wanted)

    packed = torch.arange(3200 * world * world).view(80 * world, -1).to(torch.uint8)
    local = packed.chunk(world)[rank].view(torch.float4_e2m1fn_x2)
    got = reshard({"w": local}, *layouts, bucket_size=999)["w"]
    assert_equal(got.view(torch.uint8), packed.chunk(world, 1)[rank])


def within_a_subgroup():
    members = [1, 3, 4]
    group = dist.new_group(members)
    if dist.get_rank() not in members:
        with pytest.raises(ValueError, match="not a member"):
            reshard({}, group=group)
        return
    rank, whole = dist.get_rank(group), torch.arange(30).view(6, 5)
    got = reshard({"w": whole.chunk(3)[rank]}, split(3), split(3, 1), group=group)
    assert_equal(got["w"], whole.chunk(3, 1)[rank])
    with (
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        pytest.raises(NotImplementedError, match="new_group"),
    ):
        reshard({}, group=group)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def saves_match_one_process(folder):
    world, rank = dist.get_world_size(), dist.get_rank()
    whole = torch.arange(4.0 * world * world).view(2 * world, -1)
    options = {"layout": split(world), "dtype": "bf16", "no_sync": True}
    save({"layer": {"w": rows(world)}}, folder / "slices", **options)
    retensor.save({"layer": {"w": whole}}, folder / f"alone{rank}", **options)
    assert files_in(folder / "slices") == files_in(folder / f"alone{rank}")

    with pytest.raises(FileExistsError):
        save({"w": rows(world)}, folder / "slices", **options)
    with pytest.raises(ValueError, match="bf17" if rank == 1 else "rank 1: "):
        save({"w": whole}, folder / "none", dtype="bf17" if rank == 1 else None)
    with pytest.raises(retensor.CorruptError, match="replicas differ"):
        save({"w": whole + rank}, folder / "none")
    assert not (folder / "none").exists()

    spread = distribute_tensor(whole, init_device_mesh("cpu", (world,)), [Shard(1)])
    state = {"model": {"w": spread}, "step[0]": torch.tensor(7), "epoch": 3}
    save(state, folder / "rows", no_sync=True)
    written = load_file(folder / "rows" / f"rank-{rank:05}-of-{world:05}.safetensors")
    assert_equal(written["model.w"], rows(world))
    assert_equal(written["step[0]"], state["step[0]"])
    kept = iter(["model.*"])  # It can be read only once.
    save(state, folder / "torch", to="torch", dtype="bf16", keep_dtype=kept, no_sync=True)
    written = torch.load(folder / "torch" / f"rank-{rank:05}-of-{world:05}.pt")
    assert written["epoch"] == 3
    assert_equal(written["model.w"], rows(world))
    save({"layer": {"w": spread}}, folder / "dtensors", **options)
    assert files_in(folder / "dtensors") == files_in(folder / "slices")


def on_any_number_of_ranks(folder):
    saves_match_one_process(folder)
    layouts_match_numpy(20)
    buckets_bound_the_messages()
    failures_in_a_run_reach_every_rank()
    if dist.get_world_size() == 3:
        disagreements_are_errors()
        special_tensors()
    if dist.get_world_size() == 4:
        dtensors_match_redistribution()
        a_trainer_feeds_a_server()
    if dist.get_world_size() == 5:
        within_a_subgroup()


def lose_a_rank(folder, sends_left):
    """Rank 0 sends to 2, and 1 to 3. So when 0 is killed, some ranks have no message from it."""
    rank, by_rows, exchange = dist.get_rank(), split(2), Group._exchange
    countdown = []

    def doomed(self, sends, receives):
        if countdown and any(len(memory) > 512 for _, memory in sends) and not countdown.pop():
            os.kill(os.getpid(), signal.SIGKILL)
        exchange(self, sends, receives)

    local = {"w": torch.ones(1024, 4)} if rank < 2 else {}
    with mock.patch.object(Group, "_exchange", doomed):
        plan = Resharder(local, by_rows, by_rows, ranks=[2, 3], bucket_size=1024)
        plan.run()
        countdown += range(sends_left + 1) if rank == 0 else []
        with pytest.raises(ConnectionError, match=f"rank {rank} lost contact"):
            plan.run()
    with pytest.raises(ConnectionError):
        plan.run()
    # Stay, so that no rank learns of the failure only from another's exit.
    (folder / f"survived-{rank}").touch()
    while len(list(folder.glob("survived-*"))) < 3:
        time.sleep(0.01)
    os._exit(0)
