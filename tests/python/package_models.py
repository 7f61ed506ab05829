"""Seeded random models for the package's tests."""

import random

import torch
from torch import nn

SEEDS = range(6)


def random_tensor(rng, dtype=torch.float32, contiguous=True):
    shape = [rng.choice([1, 2, 3, 5]) for _ in range(rng.randrange(5))]
    tensor = (torch.randn(shape) * 9).to(dtype)
    if contiguous or not shape:
        return tensor
    if rng.random() < 0.3:
        return torch.stack([tensor, tensor], -1)[..., 0]
    return tensor.permute(rng.sample(range(len(shape)), len(shape)))


def random_model(seed, contiguous=True):
    """Nested modules, with gradients, frozen parameters, and buffers of both kinds."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    modules = [nn.Module()]
    for index in range(rng.randrange(6, 12)):
        module = nn.Module()
        rng.choice(modules).add_module(f"m{index}", module)
        modules.append(module)
        module.weight = nn.Parameter(random_tensor(rng, contiguous=contiguous), rng.random() < 0.8)
        if module.weight.requires_grad and rng.random() < 0.6:
            module.weight.grad = torch.randn_like(module.weight)
        module.register_parameter("bias", None)
        buffer = random_tensor(rng, rng.choice([torch.float32, torch.int64]), contiguous)
        module.register_buffer("buffer", buffer, persistent=rng.random() < 0.7)
    return modules[0]


class Awkward(nn.Module):
    """Everything that the original flatten_params gets wrong."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.transposed = nn.Parameter(torch.randn(5, 4).t())
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)
        self.second.weight = self.first.weight
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.frozen = nn.Parameter(torch.randn(5), requires_grad=False)
        self.sometimes = nn.Parameter(torch.randn(()))

    def forward(self, seed, use_all=True):
        x = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
        x = self.second(self.first(self.conv(x).mean((2, 3)) @ self.transposed).tanh())
        return (x * self.frozen * (self.sometimes if use_all else 1)).square().mean()


def small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64}
    config = LlamaConfig(
        num_hidden_layers=2, num_attention_heads=4, tie_word_embeddings=True, **sizes
    )
    return LlamaForCausalLM(config)


def llama_loss(model, seed):
    tokens = torch.randint(64, (2, 8), generator=torch.Generator().manual_seed(seed))
    return model(tokens, labels=tokens).loss


def everything(model):
    """Copies of all parameters, gradients and buffers, by name."""
    tensors = dict(model.named_buffers(remove_duplicate=False))
    for name, param in model.named_parameters(remove_duplicate=False):
        tensors[name] = param
        if param.grad is not None:
            tensors[f"{name}.grad"] = param.grad
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def assert_equal(got, wanted, **checks):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, **checks)
