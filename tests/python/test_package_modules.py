"""convert_module, to_empty and load_into, each beside PyTorch's own."""

import json
import signal
import weakref

import pytest
import retensor
import retensor.torch as rt
import support
import torch
from package_models import SEEDS, Awkward, assert_equal, everything, random_model
from process_group import run_ranks
from safetensors.torch import load_file, save_file
from torch import nn


@pytest.fixture(params=["set_data", "overwrite", "swap"])
def policy(request):
    """Sets the flags through our functions, for PyTorch's to follow too."""
    rt.set_overwrite_module_params_on_conversion(request.param != "set_data")
    rt.set_swap_module_params_on_conversion(request.param == "swap")
    yield request.param
    torch.__future__.set_overwrite_module_params_on_conversion(False)
    torch.__future__.set_swap_module_params_on_conversion(False)
    assert not rt.get_overwrite_module_params_on_conversion()
    assert not rt.get_swap_module_params_on_conversion()


def observe(model, change):
    """The model after `change`, and which of its objects are the old ones."""
    old = list(model.parameters())
    change(model)
    now = zip(model.parameters(), old, strict=True)
    return everything(model), [(new is before, new.requires_grad) for new, before in now]


def save(tensors, path):
    save_file(
        {
            name: t.detach().clone(memory_format=torch.contiguous_format)
            for name, t in tensors.items()
        },
        path,
    )
    return path


@pytest.mark.usefixtures("policy")
@pytest.mark.parametrize("seed", SEEDS)
def test_conversion_beside_the_original(seed):
    for dtype, device in [(torch.bfloat16, None), (torch.float32, "cpu"), (torch.half, "meta")]:
        ours, theirs = (random_model(seed, contiguous=False) for _ in range(2))
        got = observe(ours, lambda m, to=(dtype, device): rt.convert_module(m, *to))
        wanted = observe(theirs, lambda m, to=(device, dtype): m.to(*to))
        assert_equal(got, wanted, check_stride=True)


def tied_model():
    model = Awkward()
    model.alias = nn.Parameter(model.transposed.detach().t())
    model.register_buffer("scale", torch.ones(2))
    model.first.register_buffer("scale", model.scale)
    model.first.weight.tag = "kept"
    return model


def assert_tied(model):
    assert model.first.weight is model.second.weight
    assert model.first.weight.tag == "kept"
    assert model.scale is model.first.scale
    assert model.alias.t().is_set_to(model.transposed)


@pytest.mark.usefixtures("policy")
def test_ties_survive_conversion_and_meta():
    model = rt.convert_module(tied_model(), torch.float64)
    assert_tied(model)
    assert_equal(model.state_dict(), tied_model().double().state_dict())
    rt.to_empty(rt.convert_module(model, device="meta"), "cpu")
    assert_tied(model)
    assert {(t.device.type, t.dtype) for t in model.state_dict().values()} == {
        ("cpu", torch.double)
    }


@pytest.mark.parametrize("policy", ["set_data", "overwrite", "swap"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam, torch.optim.RMSprop])
def test_the_optimizer_follows(kind, policy):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(1, 2, dtype=model.weight_hh_l0.dtype))[0].sum().backward()
        optimizer.step()

    ours, theirs = nn.GRU(2, 2), nn.GRU(2, 2).double()
    optimizer, their_optimizer = kind(ours.parameters()), kind(theirs.parameters())
    step(ours, optimizer)
    theirs.load_state_dict(ours.state_dict())
    state = retensor.tree.map(
        lambda v: v.clone() if torch.is_tensor(v) else v, optimizer.state_dict()
    )
    their_optimizer.load_state_dict(state)
    rt.convert_module(ours, torch.float64, policy=policy, optimizer=optimizer)
    step(ours, optimizer)
    step(theirs, their_optimizer)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-6, atol=0)
    assert not torch.equal(ours.bias_hh_l0, ours.bias_hh_l0.float().double())


def test_a_failed_conversion_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
    model[1].bias.data[0] = 1e9
    before = everything(model)
    for hold in (lambda p: p.view(-1), weakref.ref, lambda p: p * p, lambda p: p.grad.view(-1)):
        holder = hold(model[1].weight)
        with pytest.raises(RuntimeError, match=r"Couldn't swap 1\.weight"):
            rt.convert_module(model, torch.float64, policy="swap")
        del holder
    with pytest.raises(OverflowError, match=r"1\.bias"):
        rt.convert_module(model, torch.float16)
    with pytest.raises(TypeError, match="floating"):
        rt.convert_module(model, torch.int8)
    with pytest.raises(ValueError, match="policy"):
        rt.convert_module(model, torch.float64, policy="swop")
    with pytest.raises(NotImplementedError, match="to_empty"):
        rt.convert_module(nn.Sequential(model, nn.Linear(1, 1, device="meta")), torch.double, "cpu")
    assert_equal(everything(model), before)
    assert rt.convert_module(model, torch.float16, allow_overflow=True)[1].bias[0].isinf()


def test_an_overflow_in_pytorchs_own_cast_is_refused_too():
    for large in (Doubling(torch.tensor([1e9])), torch.tensor([0, 1e9]).to_sparse()):
        model = nn.Linear(1, 1)
        model.register_buffer("large", large)
        with pytest.raises(OverflowError, match="large"):
            rt.convert_module(model, torch.float16)
        assert model.weight.dtype == model.large.dtype == torch.float32


def test_views_of_separate_meta_tensors_are_not_tied():
    model = nn.ParameterList(torch.empty(4, device="meta")[2:] for _ in range(2))
    rt.to_empty(model, "cpu")
    assert model[0].data_ptr() != model[1].data_ptr()


@pytest.mark.usefixtures("policy")
def test_unusual_modules_convert():
    class OwnApply(nn.Linear):
        def _apply(self, fn):
            self.plain = fn(self.plain)
            return super()._apply(fn)

    model = OwnApply(2, 2)
    model.plain, model.tied = torch.ones(1), model.bias
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    model.register_buffer("negated", torch.tensor([2j]).conj().imag)
    rt.convert_module(model, torch.float64)
    assert {t.dtype for t in (model.plain, model.sparse, model.bias)} == {torch.float64}
    assert (model.tied is model.bias, model.negated.item()) == (True, -2)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_loading_beside_the_original(tmp_path, seed, assign, policy):
    state = {n: t * 3 for n, t in random_model(seed, False).half().state_dict().items()}
    del state[next(iter(state))]
    state["surplus"] = torch.ones(1)
    path = tmp_path / "state.pt"
    torch.save(state, path)
    theirs = random_model(seed, contiguous=False)
    theirs.zero_grad()
    keys = []
    wanted = observe(theirs, lambda m: keys.extend(m.load_state_dict(state, False, assign)))
    for source in (path, save(state, tmp_path / "state.safetensors"), state):
        ours = random_model(seed, contiguous=False)
        ours.zero_grad()
        got = observe(ours, lambda m, s=source: keys.extend(rt.load_into(m, s, False, assign)))
        assert_equal(got, wanted)
        assert keys[-2:] == keys[:2]


@pytest.mark.usefixtures("policy")
@pytest.mark.parametrize("assign", [False, True])
def test_ties_survive_loading_and_one_name_is_enough(tmp_path, assign):
    state = {name: tensor + 1 for name, tensor in Awkward().state_dict().items()}
    path = save({n: t for n, t in state.items() if n != "first.weight"}, tmp_path / "w.safetensors")
    model = Awkward().to("meta" if assign else "cpu")
    model.second.weight = model.first.weight
    assert rt.load_into(model, path, assign=assign) == ([], [])
    assert model.first.weight is model.second.weight
    assert_equal(dict(model.state_dict()), state)


def test_a_failed_load_changes_nothing(tmp_path):
    model = nn.Linear(2, 2)
    before, good = everything(model), {"weight": torch.ones(2, 2), "bias": torch.ones(2)}
    for index, (state, options, message) in enumerate([
        ({"weight": good["weight"]}, {}, 'Missing key.*"bias"'),
        (good | {"x": torch.ones(1)}, {}, 'Unexpected key.*"x"'),
        (good | {"bias": torch.ones(3)}, {"strict": False}, "size mismatch for bias"),
        (good | {"bias": torch.ones(2).int()}, {"assign": True}, "requires a gradient"),
    ]):  # fmt: skip
        for source in (state, save(state, tmp_path / f"{index}.safetensors")):
            with pytest.raises(RuntimeError, match=message):
                rt.load_into(model, source, **options)
    with pytest.raises(RuntimeError, match="bias is no tensor"):
        rt.load_into(model, good | {"bias": 1.0})
    retensor.save(good, tmp_path / "damaged", layout={"mesh": {"dp": 1}, "tensors": []})
    support.flip_byte(next((tmp_path / "damaged").glob("rank-*")), -1)
    with pytest.raises(retensor.CorruptError):
        rt.load_into(model, tmp_path / "damaged", atomic=True)
    assert_equal(everything(model), before)


def test_loading_writes_in_place_and_autograd_notices(tmp_path):
    model = nn.Linear(2, 3, bias=False)
    whole = torch.randn(6, 2)
    path = save({"run.w": whole}, tmp_path / "w.safetensors")
    view, loss = model.weight.detach(), model.weight.square().sum()
    layout = {"mesh": {"tp": 2}, "tensors": [{"match": "weight", "split": ["tp"]}]}
    rt.load_into(
        model, retensor.open(path), layout=layout, rank=1, select="run", rename="w=>weight"
    )
    assert_equal(view, whole[3:])
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_options_hold_for_every_read_of_a_load(tmp_path):
    a, b = torch.randn(2), torch.randn(2)
    model = nn.ParameterDict({"a": torch.zeros(2), "b": torch.zeros(2).bfloat16()})
    path = save({"a": a, "b": b}, tmp_path / "w.safetensors")
    rt.load_into(model, path, rename=iter(["a=>c", "b=>a", "c=>b"]), dtype=torch.bfloat16)
    assert_equal(model.state_dict(), {"a": b.bfloat16().float(), "b": a.bfloat16()})


def test_loading_dequantises(tmp_path):
    weight, scale = torch.randn(2, 4).to(torch.float8_e4m3fn), torch.tensor([[2.0, 3.0]])
    save({"0.weight": weight, "0.weight_scale_inv": scale}, tmp_path / "model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 2]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = nn.Sequential(nn.Linear(4, 2, bias=False))
    with pytest.raises(NotImplementedError, match="without its scale"):
        rt.load_into(model, tmp_path, strict=False)
    rt.load_into(model, tmp_path, dtype="f32")
    assert_equal(model[0].weight.data, weight.float() * scale.repeat_interleave(2, 1))


def test_unusual_modules_load(tmp_path):
    class Unusual(nn.Module):
        def get_extra_state(self):
            return torch.zeros(1)

        def set_extra_state(self, state):
            self.extra = state

    model = Unusual()
    model.lazy = nn.LazyLinear(2)
    model.register_buffer("scalar", torch.zeros(()))
    model.register_buffer("conj", torch.zeros(1, dtype=torch.complex64).conj())
    model.register_buffer("absent", torch.zeros(1, device="meta"))
    state = {
        "lazy.weight": torch.ones(2, 3),
        "lazy.bias": torch.ones(2),
        "conj": torch.tensor([1j]),
    }
    state |= dict.fromkeys(["scalar", "absent", "_extra_state"], torch.ones(1))
    with pytest.warns(UserWarning, match="absent is on meta"):
        rt.load_into(model, save(state, tmp_path / "w.safetensors"))
    assert (model.scalar.item(), model.conj.item(), model.extra.item()) == (1, 1j, 1)
    assert model.lazy(torch.ones(3)).tolist() == [4, 4]


class Doubling(nn.Parameter):
    def module_load(self, other, assign=False):
        return self.copy_(2 * other).detach()


def test_module_load_is_honoured(tmp_path, policy):
    ours, theirs = (nn.ParameterDict({"w": Doubling(torch.zeros(2))}) for _ in range(2))
    state = {"w": torch.ones(2)}
    theirs.load_state_dict(state)
    rt.load_into(ours, save(state, tmp_path / "w.safetensors"))
    assert ours["w"].tolist() == theirs["w"].tolist() == [1 + (policy == "swap")] * 2


def test_save_and_load_beside_pytorch(tmp_path):
    state = dict(Awkward().bfloat16().state_dict(), lazy=torch.tensor([1j]).conj())
    retensor.save({"model": state}, tmp_path / "out.pt")
    loaded = torch.load(tmp_path / "out.pt")["model"]
    assert_equal(loaded, state)
    assert loaded["first.weight"].is_set_to(loaded["second.weight"])
    retensor.save(state, tmp_path / "out.safetensors")
    assert_equal(load_file(tmp_path / "out.safetensors"), state)
    assert_equal(retensor.load(tmp_path / "out.pt", select="model"), state)


def test_a_saved_training_state_keeps_its_plain_values(tmp_path, caplog):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    plain = {"step": -(1 << 40), "done": True, "run": "é", "tag": ""}
    lost = {"huge": 1 << 70, "raw": b"x", "cut": "a\0b"}
    retensor.save({"optimizer": optimizer.state_dict(), **plain, **lost}, tmp_path / "out.pt")
    loaded, wanted = torch.load(tmp_path / "out.pt"), optimizer.state_dict()
    saved = loaded.pop("optimizer")
    assert repr((loaded, saved["param_groups"])) == repr((plain, wanted["param_groups"]))
    assert_equal(saved["state"], wanted["state"])
    assert all(name in caplog.text for name in lost)


def test_loading_applies_rules(tmp_path):
    rules, weight = tmp_path / "rules.json", torch.randn(2, 3)
    rules.write_text(json.dumps({"version": 1, "rules": [{"transpose": "weight"}]}))
    path, model = save({"weight": weight}, tmp_path / "w.safetensors"), nn.Linear(2, 3, bias=False)
    rt.load_into(model, path, rules=rules)
    assert_equal(
        [model.weight.data, retensor.load(path, rules=[rules])["weight"]], [weight.t()] * 2
    )


def test_dtensors_load_their_own_shards(tmp_path):
    torch.manual_seed(0)
    tensors = {"even": torch.randn(8, 4), "uneven": torch.randn(7, 3), "tiny": torch.randn(1, 1)}
    run_ranks(4, "package_ranks.load_shards", save(tensors, tmp_path / "w.safetensors"))


def test_fsdp_starts_from_meta(tmp_path):
    state = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).state_dict()
    run_ranks(2, "package_ranks.start_fsdp_from_meta", save(state, tmp_path / "w.safetensors"))


@pytest.fixture
def interrupt_after(monkeypatch):
    """Has Ctrl-C arrive as each call of a function returns."""

    def arrange(owner, name):
        original = getattr(owner, name)

        def interrupted(*args):
            original(*args)
            signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(owner, name, interrupted)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield arrange
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_ctrl_c_never_leaves_half_a_conversion(interrupt_after):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    interrupt_after(torch.utils, "swap_tensors")
    with pytest.raises(KeyboardInterrupt):
        rt.convert_module(model, torch.float64, policy="swap", optimizer=optimizer)
    for param in model.parameters():
        assert param.dtype == param.grad.dtype == optimizer.state[param]["exp_avg"].dtype
        assert param.dtype == torch.float64


class LoadsItself(nn.Linear):
    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)


def test_ctrl_c_never_leaves_half_an_assignment(interrupt_after):
    model, donor = (nn.Sequential(nn.Linear(2, 2), LoadsItself(2, 2)) for _ in range(2))
    interrupt_after(torch.utils, "swap_tensors")
    with pytest.raises(KeyboardInterrupt):
        rt.load_into(model, donor.state_dict(), assign=True, policy="swap")
    assert_equal(model.state_dict(), donor.state_dict())
