"""The main job on a published model, judged by transformers and PyTorch."""

import torch
from safetensors.torch import load_file
from support import run, write_json
from transformers import AutoModelForCausalLM, AutoTokenizer

RULES = [
    {"match": "*c_attn.weight", "split": [None, "tp"]},
    {"match": "*c_fc.weight", "split": [None, "tp"]},
    {"match": "*c_proj.weight", "split": ["tp"]},
    {"match": "*wte.weight", "split": ["tp"]},
]


def logits(folder):
    tokens = AutoTokenizer.from_pretrained(folder)("Whole or nothing.", return_tensors="pt")
    network, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    with torch.no_grad():
        return network(**tokens).logits


def test_split_reshard_and_merge_keep_the_logits(tmp_path, distilgpt2):
    source = distilgpt2
    for ranks in (4, 3):
        layout = write_json(tmp_path / "layout.json", {"mesh": {"tp": ranks}, "tensors": RULES})
        run("convert", source, tmp_path / f"tp{ranks}", "--layout", layout, "--no-sync")
        source = tmp_path / f"tp{ranks}"
    last = load_file(source / "rank-00002-of-00003.safetensors")["transformer.wte.weight"]
    whole = load_file(f"{distilgpt2}/model.safetensors")["transformer.wte.weight"]
    assert torch.equal(last, whole.chunk(3)[2])

    run("convert", source, tmp_path / "merged", "--max-file-size", "200MB", "--no-sync")
    assert (tmp_path / "merged" / "model.safetensors.index.json").exists()
    assert torch.equal(logits(tmp_path / "merged"), logits(distilgpt2))


def test_bf16_equals_pytorchs_bit_for_bit(tmp_path, distilgpt2):
    run("convert", distilgpt2, tmp_path / "bf16", "--dtype", "bf16", "--no-sync")
    got = load_file(tmp_path / "bf16" / "model.safetensors")
    original = load_file(f"{distilgpt2}/model.safetensors")
    assert got.keys() == original.keys()
    for name, tensor in original.items():
        assert torch.equal(got[name].view(torch.int16), tensor.bfloat16().view(torch.int16)), name
