"""Training runs of a transformers model, which leave a DCP folder and a ZeRO folder."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import LlamaForCausalLM
from zero_runs import start


def write_runs(folder):
    model = LlamaForCausalLM.from_pretrained(folder / "model")
    start(model, model.parameters(), {"stage": 2}).save_checkpoint(folder / "zero-run")

    model = fully_shard(LlamaForCausalLM.from_pretrained(folder / "model"))
    weights, moments = get_state_dict(model, torch.optim.AdamW(model.parameters()))
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "dcp-run")
