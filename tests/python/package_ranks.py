"""What each gloo rank does in the package's tests."""

import retensor.torch as rt
import torch
import torch.distributed as dist
from package_models import Awkward, assert_equal, llama_loss, small_llama
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard


def train_beside_one_process(make_model, loss):
    """One all-reduce of the flat gradient a step equals one process that sees every batch."""
    ours, alone = make_model(), make_model()
    flat = rt.flatten_params(ours.parameters(), chunk=2)
    optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01) for model in (ours, alone)]
    for step in range(4):
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss(ours, 2 * step + dist.get_rank()).backward()
        dist.all_reduce(flat.grad)
        loss(alone, 2 * step).backward()
        loss(alone, 2 * step + 1).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_equal(ours.state_dict(), alone.state_dict())
    assert not torch.equal(flat[:32], next(make_model().parameters()).flatten()[:32])


def train():
    train_beside_one_process(small_llama, llama_loss)
    # Only rank 0 uses one of the parameters.
    train_beside_one_process(Awkward, lambda model, seed: model(seed, use_all=seed % 2 == 0))


def load_shards(path):
    whole = load_file(path)
    mesh = init_device_mesh("cpu", (2, 2))
    for placements in [
        [Shard(0), Replicate()],
        [Shard(1), Shard(0)],
        [Shard(0), Shard(0)],
        [_StridedShard(0, split_factor=2), Shard(0)],
        [_StridedShard(0, split_factor=2), Replicate()],
    ]:
        wanted = {
            name: distribute_tensor(t, mesh, placements, src_data_rank=None)
            for name, t in whole.items()
        }
        for source in (path, whole, wanted):
            for options in ({}, {"assign": True}, {"atomic": True}):
                model = nn.ParameterDict({n: torch.zeros_like(t) for n, t in wanted.items()})
                rt.load_into(model, source, **options)
                for name, tensor in wanted.items():
                    assert model[name].placements == tensor.placements
                    assert_equal(model[name].to_local(), tensor.to_local())


def start_fsdp_from_meta(path):
    def make():
        return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))

    with torch.device("meta"):
        model = fully_shard(make(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    rt.load_into(rt.to_empty(model, "cpu"), path)
    rt.convert_module(model, torch.float64)
    plain = make().double()
    plain.load_state_dict(load_file(path))
    x = torch.ones(2, 5, dtype=torch.float64)
    assert_equal(model(x), plain(x))
