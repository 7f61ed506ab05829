"""Training runs that leave distributed checkpoints, written by PyTorch itself.

A case NAME is the folder NAME, and NAME.truth, which holds its whole tensors as PyTorch's own
collectives gather them.
"""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardedTensor, init_from_local_shards
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

State = dict[str, Any]


class Model(nn.Module):
    """Its sizes divide by no rank count, and `gate` leaves some ranks with nothing."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(67, 24)
        self.up = nn.Linear(24, 37)
        self.down = nn.Linear(37, 24, bias=False)
        self.gate = nn.Linear(24, 2)
        self.register_buffer("scale", torch.rand(24))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(tokens) * self.scale
        return self.gate(self.down(self.up(hidden).relu())).square().mean()


def train(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    model(torch.arange(67).roll(step + dist.get_rank())[:60]).backward()
    optimizer.step()
    optimizer.zero_grad()


def flatten(tree: Any, prefix: str = "") -> State:
    """Every leaf of nested dicts, lists and tuples, by its dotted name."""
    if not isinstance(tree, dict | list | tuple):
        return {prefix[:-1]: tree}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {
        name: leaf for key, item in items for name, leaf in flatten(item, f"{prefix}{key}.").items()
    }


def whole(value: Any) -> Any:
    if isinstance(value, ShardedTensor):
        out = torch.empty(value.size(), dtype=value.dtype) if dist.get_rank() == 0 else None
        value.gather(0, out)
        return out
    return value.full_tensor() if isinstance(value, DTensor) else value


def save_truth(state: State, case: Path) -> None:
    truth = {name: whole(value) for name, value in flatten(state).items()}
    if dist.get_rank() == 0:
        torch.save(truth, case.with_suffix(".truth"))


def save_dcp(state: State, case: Path, **options: Any) -> None:
    save_truth(state, case)
    dcp.save(state, checkpoint_id=case, **options)


def save_own_file(
    state: State, case: Path, name: str = "model_world_size_{world}_rank_{rank}.pt"
) -> None:
    case.mkdir(exist_ok=True)
    torch.save(state, case / name.format(world=dist.get_world_size(), rank=dist.get_rank()))


def save_per_rank(state: State, case: Path, *name: str) -> None:
    save_truth(state, case)
    save_own_file(state, case, *name)


def fsdp2(model: Model, mesh: DeviceMesh) -> torch.optim.Optimizer:
    for part in (model.up, model.down, model):
        fully_shard(part, mesh=mesh)
    return torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.8, 0.95), foreach=False)


def training_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> State:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": 2}


def trained_fsdp2(mesh: DeviceMesh) -> State:
    model = Model()
    optimizer = fsdp2(model, mesh)
    for step in range(2):
        train(model, optimizer, step)
    return training_state(model, optimizer)


def fsdp1_state() -> State:
    model = FullyShardedDataParallel(Model(), device_id=torch.device("cpu"))
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        return model.state_dict()


def fsdp_over_tp_state(mesh: DeviceMesh) -> State:
    model = Model()
    parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fsdp2(model, mesh["dp"])
    return model.state_dict()


def numbered(*shape: int) -> torch.Tensor:
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


def placement_state(mesh: DeviceMesh) -> State:
    placements = {
        "columns": [Shard(1), Shard(1)],
        "grid": [Shard(2), Shard(0)],
        "copies": [Replicate(), Replicate()],
        "strided": [Replicate(), _StridedShard(1, split_factor=3)],
        "strided_twice": [_StridedShard(0, split_factor=2), _StridedShard(1, split_factor=4)],
    }
    state: State = {
        name: distribute_tensor(numbered(7, 13, 3), mesh, places, src_data_rank=None)
        for name, places in placements.items()
    }
    state["scalar"] = distribute_tensor(torch.tensor(2.5), mesh)
    state["parameter"] = nn.Parameter(distribute_tensor(numbered(5, 2), mesh["tp"], [Shard(0)]))
    state["transposed"] = distribute_tensor(numbered(5, 6), mesh["dp"], [Shard(0)]).t()
    return state | {"reordered": reordered(mesh)}


def reordered(mesh: DeviceMesh) -> DTensor:
    """Rows cut by the second mesh dimension first, which only `shard_order` records."""
    rows = numbered(12, 2).chunk(2)[mesh["tp"].get_local_rank()].chunk(2)
    meta = TensorMeta(torch.Size([12, 2]), (2, 1), torch.float32)
    spec = DTensorSpec(mesh, (Shard(0), Shard(0)), meta, (ShardOrderEntry(0, (1, 0)),))
    return DTensor(rows[mesh["dp"].get_local_rank()].clone(), spec, requires_grad=False)


def grid_of_shards() -> ShardedTensor:
    rank = dist.get_rank()
    boxes = [[(0, 2, 0, 3), (2, 5, 3, 7)], [], [(0, 2, 3, 7), (2, 5, 0, 3)]][rank]
    shards = [
        LocalShard.from_tensor_and_offsets(numbered(5, 7)[a:b, c:d].clone(), [a, c], rank)
        for a, b, c, d in boxes
    ]
    return init_from_local_shards(shards, 5, 7)


def write_run(case: Path) -> None:
    save_dcp(trained_fsdp2(init_device_mesh("cpu", (dist.get_world_size(),))), case)


def write_dcp_on_three(root: Path) -> None:
    state = trained_fsdp2(init_device_mesh("cpu", (3,)))
    save_dcp(state, root / "fsdp2")
    save_dcp(fsdp1_state(), root / "fsdp1")
    case = root / "file_per_item"
    save_dcp(state, case, storage_writer=dcp.FileSystemWriter(case, single_file_per_rank=False))
    save_dcp(state, root / "no_collectives", use_collectives=False)

    weights = state["model"]
    indices = {name: 1 + i % 2 for i, name in enumerate(weights)}
    for name, tree, mapping in (
        ("safetensors", weights, None),
        ("safetensors_in_two", weights, indices),
        ("safetensors_with_value", {**weights, "step": 2}, None),
    ):
        writer = dcp.HuggingFaceStorageWriter(str(root / name), mapping, save_distributed=True)
        save_dcp(tree, root / name, storage_writer=writer)


def write_dcp_on_four(root: Path) -> None:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    save_dcp(trained_fsdp2(mesh), root / "hsdp")
    save_dcp(fsdp_over_tp_state(mesh), root / "fsdp_tp")


def write_per_rank_on_three(root: Path) -> None:
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (3,))
    state = trained_fsdp2(mesh)
    save_per_rank(state["model"], root / "fsdp2")
    save_own_file(state["optimizer"], root / "fsdp2", "optim_world_size_{world}_rank_{rank}.pt")
    save_per_rank(
        state | {"tied": state["model"]["embed.weight"].detach()}, root / "nested", "rank{rank}.pt"
    )
    save_per_rank(fsdp1_state(), root / "fsdp1", "model_rank_{rank}.pt")
    save_per_rank({"grid": grid_of_shards()}, root / "grid", "ckpt-{rank}-of-{world}.bin")
    save_own_file({"sum": distribute_tensor(torch.ones(2), mesh, [Partial()])}, root / "partial")
    save_own_file({**state["model"], "seed": torch.tensor(rank)}, root / "unequal")
    save_own_file({"w": numbered(2) + rank}, root / "plain", "rank{rank}.pt")


def write_per_rank_on_four(root: Path) -> None:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    save_per_rank(trained_fsdp2(mesh)["model"], root / "hsdp")
    save_per_rank(fsdp_over_tp_state(mesh), root / "fsdp_tp")
    save_own_file(placement_state(mesh), root / "placements")

    # As in a pipeline, each half of the ranks has tensors of its own.
    stage = mesh["dp"].get_local_rank()
    mine = distribute_tensor(numbered(5, 3) + stage, mesh["tp"], [Shard(0)])
    two_ranks = DeviceMesh("cpu", [3, 1])
    outside = distribute_tensor(numbered(3), two_ranks, [Shard(0)], src_data_rank=None)
    save_own_file({f"stage{stage}": mine, "outside": outside}, root / "stages")


def resume(cases: list[Path]) -> None:
    """Loads each checkpoint into a new run, and records what that run then holds."""
    for case in cases:
        model = Model()
        optimizer = fsdp2(model, init_device_mesh("cpu", (dist.get_world_size(),)))
        optimizer.param_groups[0].update(lr=1.0, betas=(0.5, 0.5))
        state = training_state(model, optimizer) | {"step": 0}
        dcp.load(state, checkpoint_id=case)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        save_truth(training_state(model, optimizer) | {"step": state["step"]}, case)
        train(model, optimizer, state["step"])
