"""Names from files stay text, and files that people edit read the same however they were saved."""

import json
import os
import re
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
import retensor
from support import RETENSOR, SAMPLES, flip_byte, refused, run, save, write_json

# It clears the screen in two ways, forges a line, turns the text around and ends a JSON string.
NAME = 'a\x1b[2J\x9b2J\r\nOK: \x7f\u2028\u202e"\\%s%né'
STRAY = NAME + "\udcff\udcc3"  # With bytes that are no UTF-8, as Python shows them.
UNSAFE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u202e\ud800-\udfff]|\nOK: ")


def shown(*args):
    """What the command prints, which must be harmless UTF-8 that shows the name."""
    done = subprocess.run([RETENSOR, *args], capture_output=True)
    everything = (done.stdout + done.stderr).decode()
    assert done.returncode in (0, 1, 2)
    assert not UNSAFE.search(everything), everything
    assert "%s%né" in everything
    return done.stdout


@pytest.fixture
def folder(tmp_path):
    """A model, its ranks and an archive, with the name in every place that can hold one."""
    folder = tmp_path / STRAY.replace("%s%n", "")
    folder.mkdir()
    save(folder / "model", {NAME: np.full(4, 1e30, np.float32)}, {NAME: NAME})
    layout = {"mesh": {NAME: 2}, "tensors": [{"match": "*", "split": [NAME]}]}
    job = [folder / "model", folder / "ranks", "--layout", write_json(folder / "layout", layout)]
    run("convert", *job, "--no-sync")
    marked = NAME + "@@.npy"
    with zipfile.ZipFile(folder / "npz", "w") as archive:
        archive.write(SAMPLES / "array.npy", marked)
    content = (folder / "npz").read_bytes()
    (folder / "npz").write_bytes(content.replace(b"@@.npy", b"\xff\xc3.npy"))
    return folder


def test_tables_and_json_show_any_name(folder):
    for source, name in [("model", NAME), ("ranks", NAME), ("npz", STRAY)]:
        shown("inspect", folder / source)
        shown("diff", folder / source, SAMPLES / "array.npy")
        assert list(json.loads(shown("inspect", folder / source, "--json"))["tensors"]) == [name]
        difference = shown("diff", folder / source, SAMPLES / "array.npy", "--json")
        assert name in json.loads(difference)["tensors"]
    [part, _] = json.loads(shown("inspect", folder / "ranks", "--json"))["tensors"][NAME]["parts"]
    assert os.path.exists(part["file"])

    item = {"dev_matrix": [2], "tensor_map": [0]}
    strategy = write_json(folder / "strategy", {"parallel_layout_item": {NAME: item}})
    shown("inspect", strategy)
    assert json.loads(shown("inspect", strategy, "--json"))["layouts"][0]["name"] == NAME


def test_messages_show_any_name(folder):
    model, out = folder / "model", folder / "out"
    shown("convert", model, out, "--dtype", "f16")
    shown("convert", folder / "npz", out)
    shown("convert", model, out, "--include", NAME.replace("\\", "?").replace("[", "?") + "x")
    shown("convert", model, out, "--layout", write_json(folder / "keys", {NAME: 1}))
    shown("convert", model, folder / STRAY, "--dry-run")
    shown("convert", model, folder / STRAY, "--no-sync")
    shown("convert", model, out, "--" + STRAY)
    flip_byte(folder / "ranks" / "rank-00001-of-00002.safetensors", -1)
    shown("verify", folder / "ranks")
    (folder / "ranks" / STRAY).symlink_to("nowhere")
    shown("inspect", folder / "ranks")


def test_python_keeps_names_and_escapes_messages(folder, caplog):
    assert list(retensor.open(folder / "npz")) == [STRAY]
    assert list(retensor.load(folder / "npz", framework="numpy")) == [STRAY]
    report = retensor.diff(folder / "npz", folder / "model")
    assert {finding.tensor for finding in report.findings} == {NAME, STRAY}

    with pytest.raises(OverflowError) as overflow:
        retensor.convert(folder / "model", folder / "out", dtype="f16")
    with pytest.raises((ValueError, NotImplementedError)) as unwritable:
        retensor.convert(folder / "npz", folder / "out")
    (folder / "ranks" / STRAY).symlink_to("nowhere")
    retensor.convert(folder / "ranks", folder / "out")
    retensor.load(folder / "ranks", framework="numpy")
    for message in [str(overflow.value), str(unwritable.value), *caplog.messages]:
        assert "%s%né" in message
        assert not UNSAFE.search(message)
    assert len(caplog.messages) == 2


# The file, and a conversion that reads it. Both are relative to a copy of the samples.
EDITED = {
    "layout": ("version1/layout.json", "version1/model --layout version1/layout.json"),
    "rules": ("version1/rules.json", "version1/model --rules version1/rules.json"),
    "strategy": ("strategy.json", "mindspore_ranks --src-layout strategy.json"),
    "config": ("hub/config.json", "hub --tp 2"),
    "params": ("meta/params.json", "meta --rules version1/rules_config.json"),
    "index": ("hub/model.safetensors.index.json", "hub"),
    "named index": ("hub/model.safetensors.index.json", "hub/model.safetensors.index.json"),
    "name map": ("mindspore_unified/param_name_map.json", "mindspore_unified"),
}
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-be"]


@pytest.fixture
def samples(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "samples")


def weights_from(samples, job):
    source, *options = job.split()
    run("convert", source, "out", "--no-sync", *options, cwd=samples)
    weights = [path.read_bytes() for path in sorted(samples.glob("out/*.safetensors"))]
    shutil.rmtree(samples / "out")
    return weights


@pytest.mark.parametrize("kind", EDITED)
def test_a_file_reads_the_same_from_any_editor(samples, kind):
    file, job = samples / EDITED[kind][0], EDITED[kind][1]
    wanted = weights_from(samples, job)
    text = "\n" + json.dumps(json.loads(file.read_text()), indent="\t", ensure_ascii=False)
    for encoding, ending in zip(ENCODINGS, ["\r\n", "\r\n", "\r"], strict=True):
        file.write_bytes(text.replace("\n", ending).encode(encoding))
        assert weights_from(samples, job) == wanted, encoding


@pytest.mark.parametrize("kind", [kind for kind in EDITED if kind != "named index"])
def test_a_file_that_is_no_json_gets_the_cause(samples, kind):
    file, (source, *options) = samples / EDITED[kind][0], EDITED[kind][1].split()
    text = file.read_text().rstrip()
    for content, cause in [
        (b"", "empty"),
        (text.encode("utf-32"), "UTF-8"),
        (('{"\xe9": 1, ' + text[1:]).encode("latin-1"), "UTF-8"),
        (f"// mine\n{text}".encode(), "no comments"),
        (f"```json\n{text}\n```".encode(), "Markdown"),
        (f"{text[:-1]},}}".encode(), "no comma"),
        (text.replace('"', "\u201c").encode(), "straight double quotes"),
        (f"{{\xa0{text[1:]}".encode(), "non-breaking space"),
    ]:
        file.write_bytes(content)
        message = refused(source, samples / "out", *options, cwd=samples)
        assert file.name in message
        assert cause in message


@pytest.mark.parametrize(
    ("kind", "key"), [("layout", "version"), ("rules", "version"), ("params", "dim")]
)
@pytest.mark.parametrize("spell", [float, str])
def test_an_integer_in_another_spelling_is_named(samples, kind, key, spell):
    file, (source, *options) = samples / EDITED[kind][0], EDITED[kind][1].split()
    content = json.loads(file.read_text())
    write_json(file, content | {key: spell(content[key])})
    assert re.search(f"{key}.* integer", refused(source, samples / "out", *options, cwd=samples))


def test_a_config_may_hold_whatever_python_writes(samples):
    file = samples / "hub" / "config.json"
    wanted = weights_from(samples, "hub --tp 2")
    unusual = {"a": [float("nan"), -float("inf")], "b": int(1e30), "c": "\0 NaN", "d": 1e-30}
    write_json(file, unusual | json.loads(file.read_text()))
    assert weights_from(samples, "hub --tp 2") == wanted


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_deepspeeds_latest_reads_the_same_too(samples, encoding):
    wanted = weights_from(samples, "zero2")
    (samples / "zero2" / "latest").write_bytes("tag\r\n".encode(encoding))
    assert weights_from(samples, "zero2") == wanted
