"""A Llama in Meta's own form: its files, and its forward pass with interleaved rotary pairs."""

import json
import math

import torch
from torch.nn.functional import linear, silu

VOCABULARY, HIDDEN = 96, 160
LLAMA_2 = {"dim": 64, "n_layers": 2, "n_heads": 8, "norm_eps": 1e-6, "vocab_size": -1}
LLAMA_3 = {
    "dim": 128, "n_layers": 11, "n_heads": 8, "n_kv_heads": 4, "vocab_size": VOCABULARY,
    "multiple_of": 32, "ffn_dim_multiplier": 1.3, "norm_eps": 1e-5, "rope_theta": 500000.0,
}  # fmt: skip
TOKENS = torch.randint(VOCABULARY, (48,), generator=torch.Generator().manual_seed(0))


def random_weights(params):
    dim = params["dim"]
    keys = dim // params["n_heads"] * params.get("n_kv_heads", params["n_heads"])
    layer = {
        "attention.wq": (dim, dim), "attention.wk": (keys, dim), "attention.wv": (keys, dim),
        "attention.wo": (dim, dim), "feed_forward.w1": (HIDDEN, dim),
        "feed_forward.w2": (dim, HIDDEN), "feed_forward.w3": (HIDDEN, dim),
        "attention_norm": (dim,), "ffn_norm": (dim,),
    }  # fmt: skip
    shapes = {"tok_embeddings": (VOCABULARY, dim), "norm": (dim,), "output": (VOCABULARY, dim)}
    shapes |= {f"layers.{i}.{n}": s for i in range(params["n_layers"]) for n, s in layer.items()}
    torch.manual_seed(0)
    return {
        f"{name}.weight": torch.randn(shape) / math.sqrt(shape[1])
        if len(shape) == 2
        else torch.rand(shape) + 0.5
        for name, shape in shapes.items()
    }


def write_folder(folder, params, weights, ranks, embedding_axis):
    """A rank's tensors share one storage, as they can in Meta's files."""
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps(params))
    (folder / "checklist.chk").write_text("stale sums")
    (folder / "tokenizer.model").write_text("tokens")
    axes = {"wo": 1, "w2": 1, "tok_embeddings": embedding_axis}
    for rank in range(ranks):
        parts = {
            name: weight.chunk(ranks, axes.get(name.split(".")[-2], 0))[rank]
            if weight.dim() == 2
            else weight
            for name, weight in weights.items()
        }
        flat = torch.cat([part.flatten() for part in parts.values()])
        views = flat.split([part.numel() for part in parts.values()])
        state = {n: view.view(p.shape) for (n, p), view in zip(parts.items(), views, strict=True)}
        torch.save(state, folder / f"consolidated.{rank:02}.pth")
    return folder


def rotations(params, length):
    size = params["dim"] // params["n_heads"]
    frequency = params.get("rope_theta", 10000.0) ** -(torch.arange(0, size, 2) / size)
    if params.get("use_scaled_rope"):
        # Slow waves are stretched 8 times, fast ones not at all, and those between are blended.
        share = ((8192 * frequency / (2 * math.pi) - 1) / 3).clamp(0, 1)
        frequency = frequency * (share + (1 - share) / 8)
    return torch.exp(1j * torch.outer(torch.arange(length), frequency))[:, None]


def logits(params, weights, tokens=TOKENS):
    length, heads = len(tokens), params["n_heads"]
    size, turn = params["dim"] // heads, rotations(params, length)
    future = torch.full((length, length), -math.inf).triu(1)

    def norm(x, name):
        mean = x.square().mean(-1, keepdim=True)
        return x * (mean + params["norm_eps"]).rsqrt() * weights[f"{name}.weight"]

    def project(x, name):
        return linear(x, weights[f"{name}.weight"])

    def rotate(x):
        pairs = torch.complex(x[..., 0::2], x[..., 1::2]) * turn
        return torch.view_as_real(pairs).flatten(-2)

    x = weights["tok_embeddings.weight"][tokens]
    for layer in (f"layers.{i}" for i in range(params["n_layers"])):
        h = norm(x, f"{layer}.attention_norm")
        q, k, v = (project(h, f"{layer}.attention.w{n}").view(length, -1, size) for n in "qkv")
        k, v = (t.repeat_interleave(heads // t.shape[1], 1) for t in (k, v))
        scores = torch.einsum("ihd,jhd->hij", rotate(q), rotate(k)) / math.sqrt(size) + future
        mixed = torch.einsum("hij,jhd->ihd", scores.softmax(-1), v).flatten(1)
        x = x + project(mixed, f"{layer}.attention.wo")
        h = norm(x, f"{layer}.ffn_norm")
        gate, up = (project(h, f"{layer}.feed_forward.{n}") for n in ("w1", "w3"))
        x = x + project(silu(gate) * up, f"{layer}.feed_forward.w2")
    return project(norm(x, "norm"), "output")


def transformers_logits(folder, tokens=TOKENS):
    """From a folder that must hold exactly the weights that its config calls for."""
    from transformers import AutoModelForCausalLM

    model, problems = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(problems.values()), problems
    with torch.no_grad():
        return model(tokens[None]).logits[0]
