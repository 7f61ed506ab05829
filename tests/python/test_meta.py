"""Meta's Llama folders, judged by the logits of Meta's forward pass."""

import json

import pytest
import torch
from meta_llama import LLAMA_2, LLAMA_3, logits, random_weights, transformers_logits, write_folder
from safetensors.torch import load_file
from support import flip_byte, refused, run, write_json

RULES = ("--rules", "meta-llama")


@pytest.mark.parametrize(
    ("params", "ranks", "embedding_axis"),
    [
        (LLAMA_2, 1, 1),
        (LLAMA_2, 2, 1),
        (LLAMA_2 | {"n_kv_heads": 2}, 2, 1),
        (LLAMA_3, 1, 0),
        (LLAMA_3, 4, 0),
        (LLAMA_3 | {"use_scaled_rope": True}, 2, 0),
    ],
)
def test_transformers_gives_metas_logits(tmp_path, params, ranks, embedding_axis):
    weights = random_weights(params)
    stored = weights | {"rope.freqs": torch.rand(4)} if embedding_axis else weights
    source = write_folder(tmp_path / "meta", params, stored, ranks, embedding_axis)
    run("convert", source, tmp_path / "hf", *RULES)
    names = {path.name for path in (tmp_path / "hf").iterdir()}
    assert names == {"config.json", "model.safetensors", "tokenizer.model"}
    got = transformers_logits(tmp_path / "hf")
    torch.testing.assert_close(got, logits(params, weights), atol=1e-4, rtol=0)


@pytest.fixture
def source(tmp_path):
    return write_folder(tmp_path / "meta", LLAMA_2, random_weights(LLAMA_2), 4, 1)


def test_the_ranks_are_one_model_without_any_rule(source, tmp_path):
    run("convert", source, tmp_path / "joined")
    got = load_file(tmp_path / "joined/model.safetensors")
    torch.testing.assert_close(got, random_weights(LLAMA_2), atol=0, rtol=0)


def test_a_cast_and_a_split_follow_in_the_same_pass(source, tmp_path):
    run("convert", source, tmp_path / "hf", *RULES, "--dtype", "bf16")
    run("convert", source, tmp_path / "ranks", *RULES, "--dtype", "bf16", "--tp", "2")
    run("diff", tmp_path / "hf", tmp_path / "ranks")
    assert json.loads((tmp_path / "ranks/config.json").read_text())["torch_dtype"] == "bfloat16"


@pytest.mark.parametrize("lost", [[0], [2], [3], [2, 3], [1, 2, 3]])
def test_a_missing_file_is_found(source, tmp_path, lost):
    for rank in lost:
        (source / f"consolidated.{rank:02}.pth").unlink()
    assert "missing" in refused(source, tmp_path / "hf", *RULES)


def test_damage_is_found(source, tmp_path):
    file = source / "consolidated.02.pth"
    flip_byte(file, file.stat().st_size // 2)
    assert "checksum failed" in refused(source, tmp_path / "hf", *RULES)
    state = torch.load(source / "consolidated.01.pth")
    torch.save(state | {"norm.weight": state["norm.weight"] + 1}, file)
    assert "replicas differ" in refused(source, tmp_path / "hf", *RULES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sliding_window": 4096}, "unknown key 'sliding_window'"),
        ({"n_layers": 3}, "'layers.2.feed_forward.w1.weight', which is missing"),
        ({"n_layers": 1}, "n_layers is 1"),
        ({"vocab_size": 100}, "vocab_size is 100"),
        ({"n_kv_heads": 4}, "axis 0 should be 32"),
        ({"n_heads": 0}, "must be positive"),
        ({"n_heads": "8"}, "params.json"),
    ],
)
def test_params_that_do_not_fit_are_refused(source, tmp_path, change, message):
    write_json(source / "params.json", LLAMA_2 | change)
    assert message in refused(source, tmp_path / "hf", *RULES)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_unknown_tensor_is_refused(tmp_path, ranks):
    weights = random_weights(LLAMA_2) | {"vision.patches.weight": torch.rand(8, 8)}
    source = write_folder(tmp_path / "meta", LLAMA_2, weights, ranks, 1)
    assert "'vision.patches.weight'" in refused(source, tmp_path / "hf", *RULES)


def test_one_file_alone_lacks_the_params(source, tmp_path):
    assert "name the folder" in refused(source / "consolidated.00.pth", tmp_path / "hf", *RULES)
