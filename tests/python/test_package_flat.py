"""Flat buffers, beside the same model unflattened."""

import copy
import gc
import io
import weakref

import pytest
import retensor.torch as rt
import torch
from package_models import (
    SEEDS,
    Awkward,
    assert_equal,
    llama_loss,
    random_model,
    small_llama,
)
from process_group import run_ranks
from safetensors.torch import load_file, save_file
from torch import nn


def in_memory_order(model, pick):
    """What a flat buffer should hold for `pick(parameter)`, with zeros for None."""
    parts = []
    for param in model.parameters():
        part = torch.zeros_like(param, requires_grad=False)
        if pick(param) is not None:
            part.copy_(pick(param).detach())
        parts.append(part.as_strided([part.numel()], [1]))
    return torch.cat(parts)


@pytest.mark.parametrize("seed", SEEDS)
def test_buffers_hold_the_weights_and_gradients(seed):
    ours, theirs = (random_model(seed, contiguous=seed % 2) for _ in range(2))
    flat = rt.flatten_params(ours.parameters(), chunk=8)
    weights = in_memory_order(theirs, lambda p: p)
    padding = torch.zeros(-len(weights) % 8)
    assert (type(flat), flat.requires_grad) == (nn.Parameter, False)
    assert_equal(flat.data, torch.cat([weights, padding]))
    assert_equal(flat.grad, torch.cat([in_memory_order(theirs, lambda p: p.grad), padding]))
    flat.mul_(2)
    for param, original in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_equal(param, 2 * original)
        assert (param.grad is not None) == param.requires_grad


def test_flatten_tensors():
    a, b = torch.tensor([[1, 2], [3, 4]]), torch.tensor([5, 6, 7])
    flat = rt.flatten_tensors([a, b, a], chunk=4)
    assert (type(flat), flat.tolist()) == (torch.Tensor, [1, 2, 3, 4, 5, 6, 7, 0])
    b[0] = 9
    assert flat[4] == 9
    assert rt.flatten_tensors(a.unbind(1)).tolist() == [1, 3, 2, 4]
    assert rt.flatten_params(nn.Linear(2, 3, device="meta").parameters()).grad.shape == (9,)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("real", [True, False], ids=["llama", "awkward"])
def test_training_is_the_same_flattened(real, set_to_none):
    ours, theirs = (small_llama() if real else Awkward() for _ in range(2))
    strides = [p.stride() for p in ours.parameters()]
    flat = rt.flatten_params(ours.parameters())
    assert strides == [p.stride() for p in ours.parameters()]
    optimizers = {m: torch.optim.AdamW(m.parameters(), lr=0.01) for m in (ours, theirs)}
    for step in range(5):
        for model, optimizer in optimizers.items():
            optimizer.zero_grad(set_to_none)
            for seed in (step, step + 9):
                (llama_loss(model, seed) if real else model(seed, step % 2 == 0)).backward()
            optimizer.step()
        assert_equal(flat.grad, in_memory_order(theirs, lambda p: p.grad))
        assert_equal(flat.data, in_memory_order(theirs, lambda p: p))


def test_an_optimizer_over_the_flat_parameter():
    ours, theirs = Awkward(), Awkward()
    flat = rt.flatten_params(ours.parameters())
    for model, params in [(ours, [flat]), (theirs, theirs.parameters())]:
        optimizer = torch.optim.SGD(params, lr=0.5)
        for step in range(3):
            optimizer.zero_grad()
            model(step, step != 1).backward()
            optimizer.step()
    assert_equal(ours.state_dict(), theirs.state_dict())


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_unusual_backward_passes():
    ours, theirs = Awkward(), Awkward()
    flat = rt.flatten_params(ours.parameters())
    for model in (ours, theirs):
        model.zero_grad()
        model.frozen.requires_grad_()
        torch.autograd.grad(model(0), [model.transposed])
        assert model.transposed.grad is None
        model(1).backward(create_graph=True)
        model.transposed.grad.square().sum().backward()
    assert_equal(flat.grad, in_memory_order(theirs, lambda p: p.grad))

    table = nn.Embedding(3, 1, sparse=True)
    flat = rt.flatten_params(table.parameters())
    table.zero_grad()
    table(torch.tensor([2, 2])).sum().backward()
    assert flat.grad.tolist() == [0, 0, 2]


def test_objects_that_share_memory_stay_one_weight():
    a = nn.Parameter(torch.arange(6.0).view(2, 3))
    b = nn.Parameter(a.detach().t())
    flat = rt.flatten_params([a, b])
    for _ in range(2):
        a.grad = b.grad = None
        (a.sum() + b[0].sum()).backward()
        assert flat.grad.tolist() == [2, 1, 1, 2, 1, 1]
    flat.neg_()
    assert_equal(b, -torch.arange(6.0).view(2, 3).t())


@pytest.mark.filterwarnings("error")
def test_a_flattened_model_is_copied_saved_and_freed(tmp_path):
    model = Awkward()
    flat = rt.flatten_params(model.parameters())
    model(0).backward()
    before, file = flat.grad.clone(), io.BytesIO()
    torch.save([model, flat], file)
    for twin in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0],
    ):
        assert_equal(twin.state_dict(), model.state_dict())
        twin(1).backward()
    assert_equal(flat.grad, before)

    linear = nn.Linear(2, 2)
    watcher = weakref.ref(rt.flatten_params(linear.parameters()))
    save_file(linear.state_dict(), tmp_path / "linear")
    assert_equal(load_file(tmp_path / "linear"), linear.state_dict())
    del linear
    gc.collect()
    assert watcher() is None


@pytest.mark.filterwarnings("error")
def test_a_flattened_model_moves_to_shared_memory():
    model = nn.Linear(2, 1)
    flat = rt.flatten_params(model.parameters())
    model.share_memory().zero_grad()
    model(torch.ones(2)).backward()
    assert (flat.is_shared(), flat.grad.tolist()) == (True, [1, 1, 1])


def test_refusals_change_nothing():
    good, memory = nn.Parameter(torch.ones(2)), torch.ones(4)
    sparse = nn.Parameter(torch.ones(2))
    sparse.grad = torch.ones(2).to_sparse()
    wide = nn.Parameter(torch.ones(2))
    wide.grad_dtype = torch.float64
    address = good.data_ptr()
    for others, chunk, error, message in [
        ([nn.Parameter(torch.ones(2).half())], None, RuntimeError, "FlatParameters"),
        ([memory[:3], memory[1:]], None, ValueError, "part of their memory"),
        ([memory, memory[1::2]], None, ValueError, "part of their memory"),
        ([torch.inference_mode()(torch.ones)(2)], None, ValueError, "inference"),
        ([wide], None, RuntimeError, "grad_dtype"),
        ([sparse], None, RuntimeError, "sparse"),
        ([good * 2], None, ValueError, "no leaf"),
        ([], -1, ValueError, "chunk"),
        ([1.0], None, TypeError, "float"),
    ]:
        with pytest.raises(error, match=message):
            rt.flatten_params([good, *others], chunk)
    assert (good.data_ptr(), good.grad) == (address, None)
    with pytest.raises(ValueError, match="empty"):
        rt.flatten_params([])


def test_groups_and_detachment():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1).double())
    model.count = nn.Parameter(torch.ones(3).long(), requires_grad=False)
    flat = rt.FlatParameters(model.parameters(), chunk=2)
    assert [(b.dtype, len(b)) for b in flat] == [
        (torch.long, 4),
        (torch.float, 6),
        (torch.double, 4),
    ]
    assert flat.locate(model[1].bias)[1] == 2
    model[0](torch.ones(2)).sum().backward()
    model[0].weight.grad = None
    flat.attach_grads()
    assert flat[1].grad.tolist() == [0, 0, 0, 0, 1, 1]
    flat.zero_grad()
    assert model[0].bias.grad.tolist() == [0, 0]
    assert flat.is_attached()
    model[0].double()
    assert not flat.is_attached()
    with pytest.warns(UserWarning, match="no longer follows"):
        model(torch.ones(2).double()).backward()
    with pytest.warns(UserWarning, match="no longer follows"):
        rt.convert_module(model, torch.float32)


def test_training_on_two_ranks():
    run_ranks(2, "package_ranks.train")
