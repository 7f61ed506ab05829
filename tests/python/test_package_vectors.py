"""Vectors, kept plans and inputs, each beside PyTorch's own."""

import collections

import pytest
import retensor
import retensor.torch as rt
import torch
from package_models import SEEDS, assert_equal, everything, random_model
from retensor.torch import _engine
from torch import nn
from torch.autograd import function
from torch.jit._trace import _clone_inputs


@pytest.fixture(params=[True, False], ids=["table", "older PyTorch"])
def _either_exchange(request, monkeypatch):
    monkeypatch.setattr(_engine, "HAS_EXCHANGE_TABLE", request.param)


def cat(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


@pytest.mark.usefixtures("_either_exchange")
@pytest.mark.parametrize("seed", SEEDS)
def test_to_vector_and_its_gradient(seed):
    params = list(random_model(seed).parameters())
    assert _engine.reach(params) is not None
    ours, theirs = rt.parameters_to_vector(iter(params)), nn.utils.parameters_to_vector(params)
    assert_equal(ours, theirs)
    trainable = [param for param in params if param.requires_grad]
    assert_equal(*(torch.autograd.grad(v.pow(3).sum(), trainable) for v in (ours, theirs)))
    strided = [*random_model(seed, contiguous=False).parameters(), torch.zeros(0, 2)]
    assert_equal(rt.tensor_list_to_vector(strided), cat(strided))


@pytest.mark.usefixtures("_either_exchange")
def test_unusual_tensors_to_vector():
    z = torch.randn(3, dtype=torch.complex64)
    for tensors in [
        [z.conj(), z],
        [z.conj().imag, z.real],
        [torch.ones(2).half(), torch.tensor(1.5).bfloat16()],
        [torch.tensor([70000]), torch.ones(1).half()],
        [torch.ones(3).to(torch.float8_e4m3fn)],
        [torch.ones(2, 1).expand(2, 3), torch.ones([1] * 17)],
        [torch.empty(2, 3, device="meta")],
    ]:
        assert_equal(rt.tensor_list_to_vector(tensors), cat(tensors))
    with pytest.raises(ValueError, match="at least one"):
        rt.parameters_to_vector([])
    with pytest.raises(TypeError, match="both cpu and meta"):
        rt.parameters_to_vector([z, z.to("meta")])


def test_to_vector_under_transforms_and_tracing():
    def twice(x):
        return rt.parameters_to_vector([x, x.t()]).sin()

    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(twice, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(twice, x)
    assert_equal(torch.vmap(twice)(x[None])[0], twice(x))
    assert_equal(torch.fx.experimental.proxy_tensor.make_fx(twice)(x)(2 * x), twice(2 * x))


@pytest.mark.usefixtures("_either_exchange")
@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_from_vector(seed, copy):
    ours, theirs = (random_model(seed, contiguous=False) for _ in range(2))
    params = list(ours.parameters())
    vector = torch.randn(2 * sum(p.numel() for p in params))[::2]
    addresses = [p.data_ptr() for p in params]
    nn.utils.vector_to_parameters(vector, theirs.parameters())
    assert_equal(rt.vector_to_parameter_list(vector, params), list(theirs.parameters()))
    assert addresses == [p.data_ptr() for p in params]
    rt.vector_to_parameters(vector, params, copy=copy)
    assert_equal(everything(ours), everything(theirs))
    wanted = addresses if copy else [p.data_ptr() for p in theirs.parameters()]
    assert [p.data_ptr() for p in params] == wanted


@pytest.mark.parametrize("copy", [False, True])
def test_a_wrong_vector_changes_nothing(copy):
    model = nn.Linear(2, 2)
    before = everything(model)
    wrong = [torch.ones(5), torch.ones(7), torch.ones(1, 6), torch.ones(())]
    for vector in wrong + ([] if copy else [torch.ones(6).long(), torch.ones(6, device="meta")]):
        with pytest.raises(retensor.MismatchError):
            rt.vector_to_parameters(vector, model.parameters(), copy=copy)
    with pytest.raises(TypeError, match="vec"):
        rt.vector_to_parameters([1.0] * 6, model.parameters(), copy=copy)
    assert_equal(everything(model), before)
    rt.vector_to_parameters(torch.arange(7.0)[:, None], model.parameters(), copy=copy, strict=False)
    assert model.bias.tolist() == [4, 5]
    assert rt.vector_to_parameter_list(torch.ones(0), [torch.ones(0, 3)])[0].shape == (0, 3)


def test_autograd_notices_a_write():
    weight = nn.Parameter(torch.ones(2))
    loss = weight.square().sum()
    rt.vector_to_parameters(torch.zeros(2), [weight], copy=True)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_vector_may_overlap_its_parameters():
    vector = torch.arange(4.0)
    rt.vector_to_parameters(vector, [vector[2:], vector[:2]], copy=True)
    assert vector.tolist() == [2, 3, 0, 1]


@pytest.mark.usefixtures("_either_exchange")
def test_a_kept_plan_follows_its_tensors():
    tensors, vector = [torch.randn(3, 3), torch.randn(2)], torch.zeros(11).bfloat16()
    copies = [torch.zeros(3, 3).double(), torch.zeros(2).double()]
    plans = rt.CopyPlan.gather(tensors, vector), rt.CopyPlan(tensors, copies)
    for change in (torch.Tensor.neg_, torch.Tensor.t_, lambda t: t.set_(torch.randn(3, 3))):
        change(tensors[0])
        for plan in plans:
            plan.run()
        assert_equal(vector, cat(tensors).bfloat16())
        assert_equal(copies, [tensor.double() for tensor in tensors])
    tensors[1].resize_(3)
    for plan in plans:
        with pytest.raises(retensor.MismatchError):
            plan.run()


@pytest.mark.parametrize("source", [torch.tensor([1e9]), torch.tensor([-1e9j]).conj().imag])
def test_a_copy_overflows_only_if_allowed(source):
    """The second source is out of the engine's reach."""
    half = torch.zeros(1).half()
    with pytest.raises(OverflowError, match="allow_overflow"):
        rt.CopyPlan.gather([source], half).run()
    with pytest.raises(OverflowError):
        rt.vector_to_parameters(source, [half.zero_()], copy=True)
    assert half.item() == 0
    rt.vector_to_parameters(source, params=[half], copy=True, allow_overflow=True)
    assert_equal(half, source.half())


def test_lazy_signs_are_never_dropped():
    z, vector = torch.tensor([1j]), torch.zeros(1, dtype=torch.complex64)
    plan = rt.CopyPlan.gather([z], vector)
    z.data = z.conj()
    plan.run()
    assert vector.item() == -1j
    with pytest.raises(BufferError, match="lazy sign"):
        retensor.Tensor(z.imag)


def test_nested_map_beside_the_original():
    Pair = collections.namedtuple("Pair", "a b")
    nested = [Pair(torch.ones(1), None), {"z": (), "a": (torch.zeros(1),)}]
    for condition, fn in [(torch.is_tensor, len), (lambda node: not isinstance(node, list), type)]:
        ours, theirs = (m(condition, fn) for m in (retensor.tree.nested_map, function._nested_map))
        assert repr(ours(nested)) == repr(theirs(nested))
    for description in (None, "tensors"):
        messages = []
        for nested_map in (retensor.tree.nested_map, function._nested_map):
            with pytest.raises(ValueError, match="Auto nesting") as error:
                nested_map(torch.is_tensor, len, description)([nested, 1])
            messages.append(str(error.value))
        assert messages[0] == messages[1]
    assert retensor.tree.map(abs, torch.Size([2])) == torch.Size([2])
    assert retensor.tree.map(len, torch.ones(2, 3).max(0)).indices == 3


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.filterwarnings("ignore:The .grad attribute:UserWarning:torch.jit")
def test_clone_inputs(seed):
    params = list(random_model(seed, contiguous=False).parameters())
    large = nn.Parameter(torch.randn(600, 600).t())
    large.grad = torch.randn_like(large)
    inputs = (params, {"again": params[0], "none": None, "large": large, "not a leaf": large * 2})
    ours, theirs = rt.clone_inputs(inputs), _clone_inputs(inputs)
    assert_equal(ours, theirs, check_stride=True)
    sources, clones = retensor.tree.flatten(inputs)[0], retensor.tree.flatten(ours)[0]
    for source, clone in zip(sources, clones, strict=True):
        assert (type(clone), clone.is_leaf) == (torch.Tensor, True)
        assert clone.requires_grad == source.requires_grad
        assert_equal(clone.grad, source.grad if source.is_leaf else None)
    memory = [t.data_ptr() for t in (*params, *clones, large.grad, ours[1]["large"].grad)]
    assert len(set(memory)) == len(memory)
    with pytest.raises(ValueError, match=r"type int\. Accepted types: tensors,"):
        rt.clone_inputs([1])


def test_to_device_checks_its_inputs_first():
    model, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match=r"type str$"):
        rt.to_device(model, [x, "text"], "meta")
    assert rt.to_device(model, [x], "cpu")[1][0] is x
    assert rt.do_input_map(len, {"x": (x, None)}) == {"x": (2, None)}
    if not torch.cuda.is_available():
        with pytest.raises((AssertionError, RuntimeError)):
            rt.convert_cuda(model, [x])
    assert model.weight.is_cpu
    same, (moved,) = rt.to_device(model, [x], "meta")
    assert (same, model.weight.is_meta, moved.is_meta, moved.is_leaf) == (model, True, True, False)


def test_an_upload_is_a_few_large_transfers(monkeypatch):
    """The host stands in for the device."""
    sources = [torch.randn(8, 4).t() for _ in range(100)]
    targets = [torch.empty_like(source, dtype=torch.bfloat16) for source in sources]
    transfers = []
    monkeypatch.setattr(_engine, "TRANSFER_BYTES", 64 * 40)
    monkeypatch.setattr(torch.Tensor, "to", lambda t, _: transfers.append(len(t)) or t.clone())
    _engine.Copies(to_new_memory=True).upload(list(zip(sources, targets, "w" * 100, strict=True)))
    assert transfers == [1280, 1280, 640]
    assert_equal(targets, [source.bfloat16() for source in sources])


def test_slicing_keeps_the_kind_of_tensor():
    whole = torch.randn(4, 6, dtype=torch.complex64).conj()
    for tensor in (whole, whole.real.bfloat16(), whole.to("meta")):
        assert_equal(retensor.load_tensor(tensor, [2, 3], [1, 0], 5), tensor[2:, 4:])
