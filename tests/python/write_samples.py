"""Writes the small checkpoints that the C tests read: `cd tests/samples && python THIS_FILE`.

They have no checksums, so that damage to them reaches the readers behind the pickle.
"""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from process_group import run_ranks
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import init_from_local_shards
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard
from torch_runs import numbered, save_own_file
from zero_runs import start


def write_torch() -> None:
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    weights = {"w": distribute_tensor(numbered(3, 5), mesh, [Shard(1)])}
    state = weights | {"more": [{"pair": (numbered(2), 1), "lr": 0.5}]}
    dcp.save(state, checkpoint_id="dcp")
    writer = dcp.HuggingFaceStorageWriter("dcp_safetensors", save_distributed=True)
    dcp.save(weights, storage_writer=writer)

    placements = [_StridedShard(1, split_factor=2)]
    strided = distribute_tensor(numbered(3, 5), mesh, placements, src_data_rank=None)
    shard = LocalShard.from_tensor_and_offsets(numbered(1) + rank, [rank], rank)
    state = weights | {"strided": strided, "sharded": init_from_local_shards([shard], 2)}
    save_own_file(state, Path("dtensor"), "rank{rank}.pt")


def write_zero(stage: int) -> None:
    model = torch.nn.Linear(5, 3)
    model.w = model.tied = torch.nn.Parameter(numbered(3, 5))
    model.weight.requires_grad_(False).zero_()
    model.bias.data.zero_()
    engine = start(model, [model.w, model.bias], {"stage": stage})
    engine.optimizer.param_groups[0]["lr"] = 0
    engine.backward(engine(torch.ones(5)).sum())
    engine.step()
    engine.save_checkpoint(f"zero{stage}", "tag")
    Path(f"zero{stage}", "zero_to_fp32.py").unlink(missing_ok=True)


def write_all() -> None:
    torch.serialization.set_crc32_options(False)
    write_torch()
    write_zero(2)
    write_zero(3)


if __name__ == "__main__":
    run_ranks(2, "write_samples.write_all")
