"""Nothing of a batch is alive after it, and nothing of a run after `fit`."""

import gc
import weakref

import pytest
import torch
from harness import on
from programs import Base, loader, model
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep.sharding import lifetime


class SavesItsResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.exp())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def with_a_hook_that_holds_its_tensor(x):
    x.register_hook(lambda gradient: gradient * (x > 0))
    return x


def with_a_penalty(self, x):
    logits = self(x.requires_grad_())
    return logits + torch.autograd.grad(logits.sum(), x, create_graph=True)[0].square().sum()


def with_views_and_rows(self, x):
    logits = self(x)
    logits[0].mul_(2)
    return logits.unsqueeze_(1)[:, 0] + logits.detach().std()


# From the module and the input to the logits
FORWARDS = {
    "plain": lambda self, x: self(x),
    "an input that requires a gradient": lambda self, x: self(x.requires_grad_()),
    "a reentrant checkpoint after such an input, as peft has it": lambda self, x: checkpoint(
        self.net, (x * 1).requires_grad_(), use_reentrant=True
    ),
    "a checkpoint": lambda self, x: checkpoint(self.net, x, use_reentrant=False),
    "a gradient penalty": with_a_penalty,
    "views and rows": with_views_and_rows,
    "per_shard": lambda self, x: lockstep.per_shard(self.net)(x.requires_grad_()),
    "a retained gradient": lambda self, x: (y := self(x), y.retain_grad())[0],
    "a hook": lambda self, x: with_a_hook_that_holds_its_tensor(self(x)),
    "a custom Function": lambda self, x: SavesItsResult.apply(self(x)).log(),
    "a hook on a custom Function": lambda self, x: with_a_hook_that_holds_its_tensor(SavesItsResult.apply(self(x))),
    "a hook on a leaf": lambda self, x: self(with_a_hook_that_holds_its_tensor(x.requires_grad_())),
    "a custom Function beside the loss": lambda self, x: (SavesItsResult.apply(self(x)).sin(), self(x))[1],
}
HELD_IN_A_CYCLE = ["a hook on a leaf", "a custom Function beside the loss"]  # until the batch's end breaks it


class Memory(TorchDispatchMode):
    """Notes the storage of every plain tensor that an operator makes."""

    def __init__(self):
        super().__init__()
        self.made = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor:
            self.made.add(result.untyped_storage())
        return result


def leftovers(make, name):
    """How many storages the later steps leave alive, how many tensors are gathered at a batch's end, and the model."""
    memory, alive, survivors, stock = Memory(), [], [], lifetime.end_batch

    def step(self, batch, batch_idx):
        if name in HELD_IN_A_CYCLE:
            gc.collect()
        alive.append(len(memory.made))
        with memory:
            return F.cross_entropy(FORWARDS[name](self, batch[0] * 1), batch[2])

    lifetime.end_batch = lambda mesh, found, names: survivors.extend(found) or stock(mesh, found, names)
    try:
        module = model({"training_step": step}, {})
        make(max_epochs=1).fit(module, loader(40, 8))
    finally:
        lifetime.end_batch = stock
    return alive[-1] - alive[-3], len(survivors), weakref.ref(module)


def all_leftovers(make):
    found = {name: leftovers(make, name) for name in FORWARDS}
    make(max_epochs=1).fit(model({"training_step": lambda self, batch, _: Base.loss(self, batch)}, {}), loader())
    gc.collect()  # Lightning itself holds the last model, and its Trainer and the model hold each other
    return {name: (growth, gathered, module() is None) for name, (growth, gathered, module) in found.items()}


@pytest.mark.parametrize("layout", ["dp2", pytest.param("ddp2", marks=pytest.mark.slow)])
def test_steps_leave_nothing_behind_and_finished_models_are_freed(layout):
    for found in on(layout, all_leftovers):
        assert [name for name, (growth, _, _) in found.items() if growth] == []
        assert [name for name, (_, gathered, _) in found.items() if gathered and name not in HELD_IN_A_CYCLE] == []
        assert [name for name, (_, _, is_freed) in found.items() if not is_freed] == []
