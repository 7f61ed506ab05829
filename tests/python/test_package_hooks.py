"""load_into with modules that take part in their own loading, beside load_state_dict."""

import copy
import warnings

import pytest
import retensor
import retensor.torch as rt
import torch
from package_models import assert_equal, everything
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.parametrizations import weight_norm


def old_batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
    return model, {n: t + 1 for n, t in model.state_dict().items() if "num_batches" not in n}


def old_weight_norm():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        state = nn.utils.weight_norm(nn.Linear(2, 3)).state_dict()
    return weight_norm(nn.Linear(2, 3)), state


def wrapped():
    state = nn.Sequential(nn.Linear(2, 2)).state_dict()
    return nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2))), state


def edit(module, state, prefix, *_):
    assert state[f"{prefix}turned"].shape == (2, 2)
    state[f"{prefix}0.weight"] = state.pop(f"{prefix}turned").t()
    state[f"{prefix}0.bias"] = state[f"{prefix}1.bias"]
    state[f"{prefix}1.weight"] *= 2


def edited_by_a_hook():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model.register_load_state_dict_pre_hook(edit)
    shapes = {"turned": (2, 2), "1.weight": (2, 2), "1.bias": (2,)}
    return model, {name: torch.randn(shape) for name, shape in shapes.items()}


def excuse(module, keys):
    keys.missing_keys.remove("bias")


def excused_by_a_hook():
    model = nn.Linear(2, 2)
    model.register_load_state_dict_post_hook(excuse)
    return model, {"weight": torch.ones(2, 2)}


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Linear(1, 1)
        self.register_buffer("table", torch.ones(1))
        self.register_buffer("total", torch.ones(()), persistent=False)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.table = torch.empty(state[f"{prefix}table"].shape)
        super()._load_from_state_dict(state, prefix, *rest)
        self.total.copy_(self.table.sum())


def with_its_own_loader():
    model = nn.Sequential(Growing())
    return model, {n: t + 1 for n, t in model.state_dict().items()} | {"0.table": torch.randn(5)}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        old_batch_norm,
        old_weight_norm,
        wrapped,
        edited_by_a_hook,
        excused_by_a_hook,
        with_its_own_loader,
    ],
)
def test_beside_the_original(tmp_path, make, assign):
    model, state = make()
    theirs = copy.deepcopy(model)
    keys = theirs.load_state_dict(copy.deepcopy(state), assign=assign)
    torch.save(state, tmp_path / "state.pt")
    for source in (tmp_path / "state.pt", state):
        ours = copy.deepcopy(model)
        assert rt.load_into(ours, source, assign=assign) == keys
        assert_equal(everything(ours), everything(theirs))


def test_a_hook_that_only_renames_leaves_the_load_streaming(tmp_path):
    model, state = wrapped()
    torch.save(state, tmp_path / "state.pt")
    totals = set()
    rt.load_into(model, tmp_path / "state.pt", progress=lambda _, total: totals.add(total))
    assert totals - {0} == {4 * 6}


def test_a_failed_check_undoes_what_a_module_loaded_itself():
    model, state = with_its_own_loader()
    before = everything(model)
    for wrong in ({"0.child.bias": torch.ones(3)}, {"0.surplus": torch.ones(1)}):
        with pytest.raises(retensor.MismatchError, match=next(iter(wrong))):
            rt.load_into(model, state | wrong)
        assert_equal(everything(model), before)


def test_a_failed_check_leaves_a_lazy_module_lazy():
    model = nn.LazyLinear(2)
    with pytest.raises(retensor.MismatchError, match="bias"):
        rt.load_into(model, {"weight": torch.ones(2, 3)})
    assert nn.parameter.is_lazy(model.weight)
