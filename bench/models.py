"""Random weights for the benchmarks."""

import json
from pathlib import Path

import torch

ROWS_AND_COLUMNS = [
    {"match": "*o_proj.weight", "split": [None, "tp"]},
    {"match": "*down_proj.weight", "split": [None, "tp"]},
    {"match": "*_proj.weight", "split": ["tp"]},
    {"match": "*embed_tokens.weight", "split": ["tp"]},
]


def llama_weights(layers: int = 5) -> dict[str, torch.Tensor]:
    """The shapes of a small Llama in f32: 1.14 GB with five layers."""
    hidden, inner, key_value = 2048, 5632, 256
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (key_value, hidden),
        "self_attn.v_proj": (key_value, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"embed_tokens": (32000, hidden), "norm": (hidden,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    torch.manual_seed(0)
    return {f"model.{name}.weight": torch.rand(shape) for name, shape in shapes.items()}


def write_layout(folder: Path, ranks: int) -> Path:
    path = folder / f"tp{ranks}.json"
    path.write_text(json.dumps({"mesh": {"tp": ranks}, "tensors": ROWS_AND_COLUMNS}))
    return path
