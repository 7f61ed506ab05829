"""Tensor-parallel forward passes that see only a folder of rank files and its config.

Each rank computes on its own slices, as a serving engine's worker does, and knows its heads only
from their shapes. Nothing is put back together but activations: by a sum, or for logits by a join.
"""

import json

import torch
from safetensors.torch import load_file
from torch.nn import functional


def read_folder(folder):
    ranks = [
        {
            name.removeprefix("model.").removeprefix("transformer."): tensor
            for name, tensor in load_file(path).items()
        }
        for path in sorted(folder.glob("rank-*.safetensors"))
    ]
    return json.loads((folder / "config.json").read_text()), ranks


def replicated(ranks, name):
    assert all(torch.equal(rank[name], ranks[0][name]) for rank in ranks), name
    return ranks[0][name]


def reduce(ranks, partial, bias_name):
    """The all-reduce after a row-parallel layer, whose bias is added once."""
    bias = replicated(ranks, bias_name) if bias_name in ranks[0] else 0
    return sum(partial(rank) for rank in ranks) + bias


def embed(ranks, name, tokens):
    total = 0
    for index, rank in enumerate(ranks):
        local = tokens - index * len(rank[name])
        is_mine = (local >= 0) & (local < len(rank[name]))
        total = total + rank[name][local * is_mine] * is_mine[:, None]
    return total


def unembed(ranks, config, tied_name, x):
    name = "lm_head.weight" if "lm_head.weight" in ranks[0] else tied_name
    assert len({rank[name].shape for rank in ranks}) == 1
    logits = torch.cat([x @ rank[name].T for rank in ranks], -1)
    assert logits.shape[-1] % 64 == 0
    assert not logits[:, config["vocab_size"] :].any()
    return logits[:, : config["vocab_size"]]


def soft_cap(x, cap):
    return torch.tanh(x / cap) * cap if cap else x


def heads(x, size):
    return x.unflatten(-1, (-1, size)).transpose(0, 1)


def attend(q, k, v, scale, cap=None):
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    scores = soft_cap(q @ k.mT * scale, cap)
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return (scores.masked_fill(future, -torch.inf).softmax(-1) @ v).transpose(0, 1).flatten(1)


def linear(rank, name, x):
    return functional.linear(x, rank[f"{name}.weight"], rank.get(f"{name}.bias"))


def rotate(x, theta):
    _, length, size = x.shape
    angles = torch.arange(length)[:, None] * theta ** (-torch.arange(0, size, 2) / size)
    a, b = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Decoder:
    """Llama and its relatives."""

    def __init__(self, config, ranks):
        self.config, self.ranks = config, ranks
        self.is_gemma = config["model_type"] == "gemma2"
        self.head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    def norm(self, name, x):
        weight = replicated(self.ranks, f"{name}.weight") + self.is_gemma
        return functional.rms_norm(x, x.shape[-1:], weight, self.config["rms_norm_eps"])

    def attention(self, rank, at, x):
        if f"{at}.qkv_proj.weight" in rank:
            fused = linear(rank, f"{at}.qkv_proj", x)
            width = rank[f"{at}.o_proj.weight"].shape[1]
            parts = [fused[:, :width], *fused[:, width:].chunk(2, -1)]
        else:
            parts = [linear(rank, f"{at}.{letter}_proj", x) for letter in "qkv"]
        q, k, v = (heads(part, self.head) for part in parts)
        if f"{at}.q_norm.weight" in rank:
            q, k = self.norm(f"{at}.q_norm", q), self.norm(f"{at}.k_norm", k)
        q, k = (rotate(part, self.config["rope_parameters"]["rope_theta"]) for part in (q, k))
        scale = self.config.get("query_pre_attn_scalar", self.head) ** -0.5
        mixed = attend(q, k, v, scale, self.config.get("attn_logit_softcapping"))
        return mixed @ rank[f"{at}.o_proj.weight"].T

    def gated(self, gate, up, down):
        active = (
            functional.gelu(gate, approximate="tanh") if self.is_gemma else functional.silu(gate)
        )
        return (active * up) @ down.T

    def expert(self, rank, at, index, x):
        if f"{at}.experts.gate_up_proj" in rank:
            gate, up = (x @ rank[f"{at}.experts.gate_up_proj"][index].T).chunk(2, -1)
            return self.gated(gate, up, rank[f"{at}.experts.down_proj"][index])
        if f"{at}.experts.w1.weight" in rank:
            w1, w2, w3 = (rank[f"{at}.experts.w{number}.weight"][index] for number in (1, 2, 3))
        else:
            w1, w2, w3 = (rank[f"{at}.experts.{index}.w{number}.weight"] for number in (1, 2, 3))
        return self.gated(x @ w1.T, x @ w3.T, w2)

    def mixture(self, rank, at, x):
        scores = linear(rank, f"{at}.gate", x)
        best = scores.topk(self.config["num_experts_per_tok"])
        shares = torch.zeros_like(scores).scatter(1, best.indices, best.values.softmax(-1))
        return sum(share[:, None] * self.expert(rank, at, i, x) for i, share in enumerate(shares.T))

    def feed_forward(self, rank, layer, x):
        for block in ("mlp", "block_sparse_moe"):
            if f"{layer}.{block}.gate.weight" in rank:
                return self.mixture(rank, f"{layer}.{block}", x)
        if f"{layer}.mlp.gate_up_proj.weight" in rank:
            gate, up = linear(rank, f"{layer}.mlp.gate_up_proj", x).chunk(2, -1)
        else:
            gate, up = (linear(rank, f"{layer}.mlp.{name}_proj", x) for name in ("gate", "up"))
        return self.gated(gate, up, rank[f"{layer}.mlp.down_proj.weight"])

    def layer(self, at, x):
        normed = self.norm(f"{at}.input_layernorm", x)
        change = reduce(
            self.ranks,
            lambda rank: self.attention(rank, f"{at}.self_attn", normed),
            f"{at}.self_attn.o_proj.bias",
        )
        if self.is_gemma:
            x = x + self.norm(f"{at}.post_attention_layernorm", change)
            normed = self.norm(f"{at}.pre_feedforward_layernorm", x)
        else:
            x = x + change
            normed = self.norm(f"{at}.post_attention_layernorm", x)
        change = reduce(
            self.ranks, lambda rank: self.feed_forward(rank, at, normed), f"{at}.mlp.down_proj.bias"
        )
        return x + (
            self.norm(f"{at}.post_feedforward_layernorm", change) if self.is_gemma else change
        )

    def logits(self, tokens):
        x = embed(self.ranks, "embed_tokens.weight", tokens)
        x = x * self.config["hidden_size"] ** 0.5 if self.is_gemma else x
        for index in range(self.config["num_hidden_layers"]):
            x = self.layer(f"layers.{index}", x)
        logits = unembed(self.ranks, self.config, "embed_tokens.weight", self.norm("norm", x))
        return soft_cap(logits, self.config.get("final_logit_softcapping"))


class Gpt2:
    """Its weights are stored as [inputs, outputs]."""

    def __init__(self, config, ranks):
        self.config, self.ranks = config, ranks

    def norm(self, name, x):
        weight, bias = (replicated(self.ranks, f"{name}.{kind}") for kind in ("weight", "bias"))
        return functional.layer_norm(
            x, x.shape[-1:], weight, bias, self.config["layer_norm_epsilon"]
        )

    def attention(self, rank, at, x):
        size = self.config["n_embd"] // self.config["n_head"]
        fused = x @ rank[f"{at}.c_attn.weight"] + rank[f"{at}.c_attn.bias"]
        q, k, v = (heads(part, size) for part in fused.chunk(3, -1))
        return attend(q, k, v, size**-0.5) @ rank[f"{at}.c_proj.weight"]

    def feed_forward(self, rank, at, x):
        inner = x @ rank[f"{at}.c_fc.weight"] + rank[f"{at}.c_fc.bias"]
        return functional.gelu(inner, approximate="tanh") @ rank[f"{at}.c_proj.weight"]

    def block(self, partial, at, x):
        return reduce(self.ranks, lambda rank: partial(rank, at, x), f"{at}.c_proj.bias")

    def logits(self, tokens):
        positions = replicated(self.ranks, "wpe.weight")[: len(tokens)]
        x = embed(self.ranks, "wte.weight", tokens) + positions
        for at in (f"h.{index}" for index in range(self.config["n_layer"])):
            x = x + self.block(self.attention, f"{at}.attn", self.norm(f"{at}.ln_1", x))
            x = x + self.block(self.feed_forward, f"{at}.mlp", self.norm(f"{at}.ln_2", x))
        return unembed(self.ranks, self.config, "wte.weight", self.norm("ln_f", x))


def parallel_logits(folder, tokens):
    config, ranks = read_folder(folder)
    return (Gpt2 if config["model_type"] == "gpt2" else Decoder)(config, ranks).logits(tokens)
