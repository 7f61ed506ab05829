"""Rank files from --tp must compute what transformers' unsplit model computes."""

import pytest
import torch
from parallel_forward import parallel_logits
from safetensors.torch import load_file, save_file
from support import run
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

VOCABULARY = 101
TOKENS = torch.tensor([5, 100, 0, 63, 64, 31, 32, 96, 17, 80])
DECODER = {
    "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 12,
    "num_key_value_heads": 2,
}  # fmt: skip
EXPERTS = {**DECODER, "num_local_experts": 12, "num_experts_per_tok": 3}
GPT2 = {"n_embd": 48, "n_head": 12, "n_layer": 2, "n_positions": 16}

# With 2 KV heads, ranks share them at every degree above 2.
CASES = {
    "llama": ("llama", DECODER, [4, 2, 12, 1]),
    "llama-biases": ("llama", {**DECODER, "attention_bias": True, "mlp_bias": True}, [6]),
    "llama-full-heads": ("llama", {**DECODER, "num_key_value_heads": 12}, [3, 4]),
    "mistral": ("mistral", {**DECODER, "head_dim": 8}, [4, 2]),
    "qwen2": ("qwen2", {**DECODER, "tie_word_embeddings": True}, [4, 2]),
    "qwen3": ("qwen3", {**DECODER, "head_dim": 16}, [4, 2]),
    "gemma2": ("gemma2", {**DECODER, "head_dim": 8, "query_pre_attn_scalar": 6}, [4, 2]),
    "phi3": ("phi3", DECODER, [4, 2, 6]),
    "phi3-one-kv-head": ("phi3", {**DECODER, "num_key_value_heads": 1}, [4, 3]),
    "mixtral": ("mixtral", EXPERTS, [4, 2]),
    "gpt2": ("gpt2", GPT2, [4, 3]),
    "gpt2-inner": ("gpt2", {**GPT2, "n_inner": 60, "tie_word_embeddings": False}, [6]),
}


def logits_of(network, tokens):
    with torch.no_grad():
        return network.eval()(tokens[None]).logits[0]


def save_random_model(folder, family, sizes, **save_options):
    """Returns its logits. Biases and norms are random too, or a wrong cut would not show."""
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(family, vocab_size=VOCABULARY, **tokens, **sizes)
    network = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(7)
    for parameter in network.parameters():
        parameter.data.normal_(0, 0.3, generator=generator)
    network.save_pretrained(folder, **save_options)
    return logits_of(network, TOKENS)


def split(source, destination, degree, *options):
    done = run("convert", source, destination, "--tp", degree, *options, "--no-sync", "--quiet")
    assert not done.stderr
    assert len(list(destination.glob("rank-*"))) == degree
    return destination


def assert_logits(folder, wanted, tokens=TOKENS):
    torch.testing.assert_close(parallel_logits(folder, tokens), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_ranks_compute_the_unsplit_logits(tmp_path, case):
    family, sizes, degrees = CASES[case]
    source = tmp_path / "model"
    wanted = save_random_model(source, family, sizes)
    for degree in degrees:  # Each from the ranks before it.
        source = split(source, tmp_path / f"tp{degree}", degree)
        assert_logits(source, wanted)
    run("diff", tmp_path / "model", source)


@pytest.mark.parametrize(
    ("original", "name"),
    [(True, "block_sparse_moe.experts.11.w3.weight"), (False, "mlp.experts.gate_up_proj")],
)
def test_both_stored_forms_of_mixtral(tmp_path, original, name):
    wanted = save_random_model(tmp_path / "m", "mixtral", EXPERTS, save_original_format=original)
    assert f"model.layers.1.{name}" in load_file(tmp_path / "m" / "model.safetensors")
    assert_logits(split(tmp_path / "m", tmp_path / "ranks", 6), wanted)


@pytest.mark.parametrize(
    ("case", "rules"),
    [
        ("llama-biases", "fuse-qkv"),
        ("llama-biases", "fuse-gate-up"),
        ("phi3", "unfuse-qkv"),
        ("mixtral", "stack-experts"),
    ],
)
def test_after_shipped_rules(tmp_path, case, rules):
    wanted = save_random_model(tmp_path / "model", *CASES[case][:2])
    assert_logits(split(tmp_path / "model", tmp_path / "ranks", 4, "--rules", rules), wanted)


def test_gpt2_without_its_prefix(tmp_path):
    wanted = save_random_model(tmp_path / "model", "gpt2", GPT2)
    path = tmp_path / "model" / "model.safetensors"
    save_file({k.removeprefix("transformer."): v for k, v in load_file(path).items()}, path)
    assert_logits(split(tmp_path / "model", tmp_path / "ranks", 4), wanted)


def test_the_judge_catches_a_fused_tensor_cut_as_one(tmp_path):
    wanted = save_random_model(tmp_path / "model", "phi3", DECODER)
    text = run("layout", tmp_path / "model", "--tp", 2).stdout
    (tmp_path / "naive.json").write_text(text.replace("[72, 72]", "[144]"))
    run("convert", tmp_path / "model", tmp_path / "ranks", "--layout", tmp_path / "naive.json")
    assert (parallel_logits(tmp_path / "ranks", TOKENS) - wanted).abs().max() > 0.1


def test_gpt2_on_published_weights(tmp_path, distilgpt2):
    text = "The ranks of a tensor-parallel model add up to the whole.<|endoftext|>"
    tokens = AutoTokenizer.from_pretrained(distilgpt2)(text, return_tensors="pt").input_ids[0]
    wanted = logits_of(AutoModelForCausalLM.from_pretrained(distilgpt2), tokens)
    four = split(distilgpt2, tmp_path / "tp4", 4)
    assert_logits(four, wanted, tokens)
    assert_logits(split(four, tmp_path / "tp3", 3), wanted, tokens)
