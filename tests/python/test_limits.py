"""Small files that ask for huge amounts, and every limit of docs/limits.md.

The command gets little memory and processor time, so a case that is not refused early dies.
"""

import copy
import io
import json
import pickle
import re
import resource
import shutil
import struct
import zipfile
import zlib

import numpy as np
import pytest
import retensor
import support
from support import ROOT, refused, run, write_json

SAMPLES = ROOT / "tests" / "samples"


def starve():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def refusal(source, *options):
    return refused(source, source.with_name("out"), *options, preexec_fn=starve)


def plan(source, *options):
    return run("convert", source, source.with_name("out"), "--dry-run", *options, preexec_fn=starve)


# Pickles are spelled out, since Python would take as long over them as a naive reader.


def plain(value):
    """The opcodes that push a value with no shared parts."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 2)
    pickler.fast = True
    pickler.dump(value)
    return stream.getvalue()[2:-1]


def call(function, *arguments):
    return b"c%s\n%s\n(%stR" % (*function.encode().rsplit(b".", 1), b"".join(arguments))


def instance(name, state):
    return call(name) + state + b"b"


def dictionary(**items):
    return b"}(" + b"".join(plain(key) + item for key, item in items.items()) + b"u"


def sequence(*items):
    return b"](" + b"".join(items) + b"e"


def broadcast(*shape, key="0"):
    """One stored byte, under any shape."""
    storage = b"(" + plain("storage") + b"ctorch\nByteStorage\n" + plain(key) + plain("cpu")
    view = plain(0), plain(shape), plain((0,) * len(shape)), plain(False), b"}"
    return call("torch._utils._rebuild_tensor_v2", storage + plain(1) + b"tQ", *view)


def keep(slot):
    return b"q%c" % slot


def again(slot):
    return b"h%c" % slot


def sharded(shape, boxes):
    """A ShardedTensor with a shard for each (offsets, sizes)."""
    shards = []
    for offsets, sizes in boxes:
        place = instance("m.P", dictionary(shard_offsets=plain(offsets), shard_sizes=plain(sizes)))
        shards.append(instance("m.S", dictionary(tensor=broadcast(*sizes), metadata=place)))
    kind = b"ctorch.distributed._shard.sharded_tensor.api\nShardedTensor\n"
    arguments = b"(" + kind + b"ctorch\nuint8\n" + plain(shape) + b"t"
    rebuild = b"ctorch._utils\n_rebuild_wrapper_subclass\n"
    state = b"(" + sequence(*shards) + b"t"
    return call("torch._tensor._rebuild_from_type_v2", rebuild, kind, arguments, state)


def save_pickle(path, opcodes, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + opcodes + b".")
        archive.writestr("a/data/0", b"\x07")
    return path


def rules(folder, *steps, **more):
    return "--rules", write_json(folder / "rules.json", {"rules": steps, **more})


def layout(folder, ranks, *tensors):
    return "--layout", write_json(folder / "l.json", {"mesh": {"t": ranks}, "tensors": tensors})


@pytest.fixture
def file(tmp_path):
    return tmp_path / "in.pt"


@pytest.fixture
def model(tmp_path):
    tensors = {f"layers.{i}.weight": np.ones((2, 64), np.float32) for i in range(600)}
    return support.save(tmp_path / "model.safetensors", tensors)


def test_one_kilobyte_that_expands_to_four_tebibytes(file):
    save_pickle(file, dictionary(w=broadcast(1 << 21, 1 << 21)))
    assert file.stat().st_size < 1024
    assert "[2097152, 2097152]" in run("inspect", file).stdout
    for message in (
        refusal(file),
        run("verify", file, status=2).stderr,
        run("diff", file, file, status=2).stderr,
    ):
        assert "expand to 4398046511104" in message
        assert "--max-expansion" in message
    with pytest.raises(retensor.FormatError, match="max_expansion="):
        retensor.load(file)
    plan(file, "--max-expansion", re.search(r"--max-expansion (\d+)", refusal(file))[1])


def test_replicas_of_a_broadcast_count(file):
    size = 60 << 20
    save_pickle(file, dictionary(w=sharded((size,), [((0,), (size,))] * 100)))
    assert f"expand to {100 * size}" in refusal(file)


def test_deflated_tensors_count_as_expansion(tmp_path):
    source = tmp_path / "zeros.npz"
    np.savez_compressed(source, w=np.zeros(8 << 20, np.uint8))
    assert "--max-expansion" in refusal(source, "--max-expansion", 100)
    plan(source)


def test_a_deflated_pickle_may_not_inflate_far(file):
    save_pickle(file, b"N0" * (1 << 20) + dictionary(w=broadcast(1)), zipfile.ZIP_DEFLATED)
    assert "data.pkl inflates" in refusal(file)
    assert "--max-expansion 65" in refusal(file)
    run("inspect", file, "--max-expansion", 65)


def test_zip_members_may_not_share_their_bytes(tmp_path):
    source = tmp_path / "in.npz"
    with zipfile.ZipFile(source, "w") as archive:
        with archive.open("w.npy", "w") as member:
            np.save(member, np.ones(1000))
        for i in range(100):
            archive.filelist.append(copy.copy(archive.filelist[0]))
            archive.filelist[-1].filename = f"w{i}.npy"
    assert "members overlap" in refusal(source)


def test_shared_containers_that_double_sixty_times(file):
    save_pickle(file, broadcast(1) + b"2\x86" * 60)
    assert "--limit sharing=N" in refusal(file)
    save_pickle(file, broadcast(1) + b"2\x86" * 14)
    assert "--limit sharing=N" in refusal(file)
    assert "16,384 tensors" in run("inspect", file, "--limit", "sharing=100000").stdout


def test_deflate_and_sharing_do_not_multiply(file):
    save_pickle(file, sequence(broadcast(1), b"2" * 1_000_000), zipfile.ZIP_DEFLATED)
    assert "--limit sharing=N" in refusal(file)


def test_too_many_tensors_are_counted_before_they_are_made(file):
    save_pickle(file, sequence(broadcast(1), b"2" * 4_000_000))
    assert "holds too much" in refusal(file)
    assert "--limit tensors=N" in refusal(file)


def test_a_memo_that_is_copied_again_and_again(file):
    pairs = sequence(*[plain((i, i)) for i in range(2000)]) + keep(0)
    save_pickle(file, pairs + call("collections.OrderedDict", again(0)) * 20000)
    assert "--limit sharing=N" in refusal(file)


def test_a_shared_object_with_very_many_fields(tmp_path):
    """Searching its fields for each item would take the square of the file's size."""
    count = 300_000
    key = instance("m.K", b"}(" + plain("fqn") + plain("w") + b"NN" * count + b"u") + keep(0)
    storage = b"}(" + key + b"N" + (again(0) + b"N") * count + b"u"
    (tmp_path / "in").mkdir()
    metadata = instance("m.M", dictionary(state_dict_metadata=b"}", storage_data=storage))
    (tmp_path / "in" / ".metadata").write_bytes(b"\x80\x02" + metadata + b".")
    assert "has no name" in refusal(tmp_path / "in")


def test_a_shared_name_of_megabytes(tmp_path):
    (tmp_path / "in").mkdir()
    names = sequence(plain("n" * 2_000_000) + keep(0), again(0) * 50_000)
    module = b"}" + again(0) + broadcast(1) + b"s"
    save_pickle(
        tmp_path / "in" / "mp_rank_00_model_states.pt",
        dictionary(buffer_names=names, module=module),
    )
    assert "--limit name=N" in refusal(tmp_path / "in")


def test_nesting(file):
    save_pickle(file, broadcast(1) + b"\x85" * 500)
    assert "limit of 100 containers" in refusal(file)
    assert "--limit nesting=N" in refusal(file)
    copied = file.with_name("copy.pt")
    run("convert", file, copied, "--limit", "nesting=500")
    run("diff", file, copied, "--limit", "nesting=500")
    save_pickle(file, broadcast(1) + b"\x85" * 1_000_000)
    assert "--limit" not in refusal(file, "--limit", "nesting=500")


def test_json_nested_a_million_deep(model, tmp_path):
    deep = tmp_path / "deep.json"
    deep.write_text("[" * 1_000_000)
    for option in "--layout", "--rules":
        assert "depth" in refusal(model, option, deep)
    model.write_bytes(struct.pack("<Q", 1_000_005) + b'{"w":' + deep.read_bytes())
    assert "depth" in refusal(model)


def test_parts_that_lie_on_no_grid(file):
    def staircase(n):
        boxes = [((0, i), (i + 1, 1)) for i in range(n)]
        boxes += [((i + 1, i), (n - i, 1)) for i in range(n)]
        return save_pickle(file, dictionary(w=sharded((n + 1, n), boxes)))

    assert "--limit comparisons=N" in refusal(staircase(11_000))
    assert "--limit comparisons=N" in refusal(staircase(100), "--limit", "comparisons=1000")
    plan(file)


def test_cuts_that_multiply_in_a_rank_file(tmp_path):
    shape = [3] * 13
    record = ["00000000", shape, [[2, 1, 1, 1, 0, 1]] * len(shape)]
    entry = {"version": 1, "set": "0", "rank": 0, "ranks": 1, "mesh": {}, "tensors": [record]}
    text = json.dumps(entry)[:-1]
    check = zlib.crc32(f"{text}\nw U8 {shape}".replace("3, ", "3,").encode())
    text = text.replace("3, ", "3,") + f',"check":"{check:08x}"}}'
    (tmp_path / "in").mkdir()
    tensors = {"w": np.zeros(shape, np.uint8)}
    support.save(tmp_path / "in" / "r.safetensors", tensors, {"retensor": text})
    assert f"make {3**13} parts" in refusal(tmp_path / "in")


@pytest.mark.parametrize("to", ["safetensors", "torch", "dcp", "mindspore", "npz"])
def test_a_huge_mesh(model, tmp_path, to):
    assert "--limit parts=N" in refusal(model, *layout(tmp_path, 65536), "--to", to)


def test_parts_count_as_expansion(file, tmp_path):
    save_pickle(file, dictionary(**{f"w{i}": broadcast(1) for i in range(100)}))
    message = refusal(file, *layout(tmp_path, 65536))
    assert "6553600 parts" in message
    assert "--max-expansion" in message


def test_ranks(file, tmp_path):
    save_pickle(file, dictionary(w=broadcast(1)))
    for options in layout(tmp_path, 70_000), ("--tp", 1 << 40):
        assert "limit of 65536 ranks" in refusal(file, *options)
    assert "--limit ranks=N" in refusal(file, *layout(tmp_path, 1 << 62))
    done = plan(file, *layout(tmp_path, 70_000), "--limit", "ranks=70000")
    assert "70000" in done.stdout + done.stderr


def test_fields_of_broadcast_slices(tmp_path):
    (tmp_path / "in").mkdir()
    for rank in range(2):
        tensors = {f"w{i}": broadcast(65536) for i in range(500)}
        save_pickle(tmp_path / "in" / f"rank{rank}.pt", dictionary(**tensors))
    _, fields = layout(tmp_path, 2, {"match": "*", "tensor_map": [0], "field": 65536})
    assert "--limit parts=N" in refusal(tmp_path / "in", "--src-layout", fields)


def test_huge_padding(model, tmp_path):
    options = layout(tmp_path, 2, {"match": "*.7.*", "split": ["t"], "pad_to": 1 << 30})
    message = refusal(model, *options)
    assert all(word in message for word in ["pad_to", "layers.7.weight", "--max-expansion"])
    with pytest.raises(retensor.FormatError, match=r"pad_to.*max_expansion="):
        retensor.load(model, layout=options[1], rank=0)


@pytest.mark.parametrize(
    "steps",
    [
        [{"interleave": "w"}],
        [{"unstack": "w", "to": "w.#"}],
        [{"split": "w", "to": ["a", "b"], "sizes": [1 << 24] * 2, "groups": 1 << 24}],
        [{"join": ["w", "v"], "to": "x", "groups": 1 << 24}],
        [{"deinterleave": "w", "ways": 1 << 17}] * 2,
    ],
)
def test_rules_that_cut_a_broadcast_finely(file, tmp_path, steps):
    save_pickle(file, dictionary(w=broadcast(1 << 25), v=broadcast(1 << 24)))
    assert re.search("parts.*(--limit parts=|--max-exp)", refusal(file, *rules(tmp_path, *steps)))


def test_unstacking_nothing_into_very_many_tensors(file, tmp_path):
    save_pickle(file, dictionary(w=broadcast(1 << 40, 0)))
    assert "--limit parts=N" in refusal(file, *rules(tmp_path, {"unstack": "w", "to": "w.#"}))


@pytest.mark.parametrize("regex", [r"(.+)+\d\d\d\d", r"(.?){40}(?!)", r"(\w|.)*(.*)*(?!)"])
def test_slow_regular_expressions(model, tmp_path, regex):
    assert "--limit pattern=N" in refusal(model, "--rename", f"{regex}=>x")
    assert "--limit pattern=N" in refusal(model, *rules(tmp_path, {"rename": regex, "to": "x"}))


def test_names_that_double(model, tmp_path):
    steps = [{"rename": "^(.*)$", "to": r"\1\1"}] * 60
    assert "--limit name=N" in refusal(model, *rules(tmp_path, *steps))


def test_formulas_that_multiply(model, tmp_path):
    names = {f"n{i}": " * ".join([f"n{i + 1}"] * 100) for i in range(7)} | {"n7": 1}
    step = {"interleave": "*", "groups": "n0"}
    assert "limit of 1000 terms" in refusal(model, *rules(tmp_path, step, define=names))


def test_shards_that_each_add_to_large_metadata(tmp_path):
    (tmp_path / "in").mkdir()
    files = {f"w{i}": f"{i}.safetensors" for i in range(500)}
    for name, shard in files.items():
        metadata = {name: "x" * (4_000_000 if name == "w0" else 1)}
        support.save(tmp_path / "in" / shard, {name: np.ones(1)}, metadata)
    write_json(tmp_path / "in" / "model.safetensors.index.json", {"weight_map": files})
    run("convert", tmp_path / "in", tmp_path / "out.safetensors", preexec_fn=starve)
    assert support.read_raw(tmp_path / "out.safetensors")[0]["__metadata__"].keys() >= files.keys()


CLIMBERS = ["../{}", "x/../../{}", "{root}/{}", ".//{}", "././{}"]


@pytest.mark.parametrize("form", CLIMBERS)
def test_an_index_cannot_climb_out_or_respell_a_name(model, tmp_path, form):
    (tmp_path / "in" / "x").mkdir(parents=True)
    name = form.format("shard.safetensors", root=tmp_path)
    for folder in tmp_path, tmp_path / "in":
        shutil.copy(model, folder / "shard.safetensors")
    index = {"weight_map": {"layers.0.weight": name}}
    write_json(tmp_path / "in" / "model.safetensors.index.json", index)
    assert "not the name of a file inside" in refusal(tmp_path / "in")


@pytest.mark.parametrize("form", CLIMBERS)
def test_latest_cannot_either(tmp_path, form):
    source = shutil.copytree(SAMPLES / "zero2", tmp_path / "in")
    (source / "x").mkdir()
    shutil.copytree(source / "tag", tmp_path / "tag")
    (source / "latest").write_text(form.format("tag", root=tmp_path))
    assert "not the name of a folder beside it" in refusal(source)


def test_dcp_metadata_cannot_either(tmp_path):
    source = shutil.copytree(SAMPLES / "dcp", tmp_path / "in")
    shutil.copy(source / "__0_0.distcp", tmp_path / "_0.distcp")
    metadata = source / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    assert "not the name of a file inside" in refusal(source)


def test_a_storage_key_is_no_path(file, tmp_path):
    (tmp_path / "secret").write_bytes(b"x")
    save_pickle(file, dictionary(w=broadcast(1, key="../../secret")))
    assert "storage '../../secret' is missing" in refusal(file)


def test_sizes_are_refused_before_anything_is_read(model, tmp_path):
    size = 5 << 30
    with model.open("r+b") as sparse:
        sparse.write(struct.pack("<Q", 200_000_000))
        sparse.truncate(size)
    assert "--limit header=N" in refusal(model)
    (tmp_path / "in").mkdir()
    with (tmp_path / "in" / ".metadata").open("wb") as sparse:
        sparse.truncate(size)
    assert "--limit pickle=N" in refusal(tmp_path / "in")


@pytest.mark.parametrize(
    ("name", "sample", "options"),
    [
        ("header", "dcp_safetensors", []),
        ("text", "dcp", ["--layout", ROOT / "data" / "families" / "llama.json"]),
        ("text", "dcp", ["--rules", ROOT / "data" / "rules" / "unwrap.json"]),
        ("pickle", "dcp", []),
        ("pickle", "zero2", []),
        ("name", "dcp", ["--rename", "w=>weight"]),
        *[(name, sample, []) for name in ["tensors", "ranks"] for sample in ["dcp", "zero3"]],
    ],
)
def test_a_lowered_limit_is_named(tmp_path, name, sample, options):
    message = refused(SAMPLES / sample, tmp_path / "out", "--limit", f"{name}=1", *options)
    assert "limit of 1 " in message
    assert f"--limit {name}=N" in message


def test_a_legacy_pickle_has_the_same_limit(tmp_path):
    legacy = shutil.copyfile(ROOT / "fuzz/corpus/pickle/seed-legacy", tmp_path / "legacy.pt")
    assert "--limit pickle=N" in refusal(legacy, "--limit", "pickle=200")
    plan(legacy, "--limit", "pickle=1000")


def test_limits_in_python(model):
    retensor.set_limit("tensors", 599)
    try:
        with pytest.raises(retensor.FormatError, match=r'retensor\.set_limit\("tensors", N\)'):
            retensor.load(model)
        retensor.set_limit("tensors", 600)
        assert len(retensor.load(model)) == 600
        retensor.set_limit("tensors", 1)
    finally:
        retensor.set_limit("tensors", None)
    assert len(retensor.load(model)) == 600
    with pytest.raises(ValueError, match="did you mean 'ranks'"):
        retensor.set_limit("rank", 1)


def test_wrong_settings(model):
    assert "NAME=N" in refusal(model, "--limit", "ranks")
    assert "not 'many'" in refusal(model, "--limit", "ranks=many")
    assert "at most 500" in refusal(model, "--limit", "nesting=501")


def test_the_table_lists_every_limit(model):
    names = re.search("only (.*)", refusal(model, "--limit", "?=1"))[1].split(", ")
    table = (ROOT / "docs" / "limits.md").read_text()
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == names
