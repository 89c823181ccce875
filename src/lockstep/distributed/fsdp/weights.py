"""One parameter of the user's model, in the forms that it takes under fsdp.

Form          What it is                          When the model holds it
original      the user's own parameter            before and after the run
sharded       a DTensor with this rank's slice    between steps, so the optimizer and the hooks see this one
unsharded     the whole value, gathered           in a step, while the weight's block runs
placeholder   a tensor that refuses to be used    in a step, while the weight's block does not run
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from lockstep.distributed.fsdp import tensors
from lockstep.distributed.fsdp.absent import AbsentParameter
from lockstep.distributed.group import Group
from lockstep.messages import UsageError

# What a placeholder lets its DTensor answer.
_ANSWERED_BY_SLICE = set("shape size numel dim ndim dtype device is_cuda requires_grad grad grad_fn".split())


class Weight:
    """A parameter's forms, and the places where the model holds it. Its `Block` sets `sharded` and `unsharded`.

    number: its position among the model's parameters, which is the same on all ranks.
    main_dtype: the one dtype whose gradients FSDP2 reduces.
    """

    sharded: DTensor
    unsharded: nn.Parameter  # FSDP2 frees its memory between uses
    unsharded_data: Tensor  # that memory, in case something points `unsharded` elsewhere

    def __init__(
        self,
        number: int,
        name: str,
        original: nn.Parameter,
        main_dtype: torch.dtype,
        group: Group,
        device: torch.device,
    ) -> None:
        self.number = number
        self.name = name
        self.original = original
        self.group = group
        self.device = device

        # FSDP2 slices neither scalars nor whole numbers. Every rank keeps all of those.
        has_rows = original.ndim > 0 and original.numel() > 0
        self.is_sliced = has_rows and (original.is_floating_point() or original.dtype == main_dtype)
        # Whether FSDP2 averages its gradient. Any other is summed as under ddp, and each rank keeps its slice of that.
        self.is_averaged = has_rows and original.dtype == main_dtype

        self.places: list[tuple[nn.Module, str]] = []  # a layer and an attribute; several for a tied weight
        self.installed: Tensor | None = original  # the form that those places hold
        self.in_backward = False  # a backward pass is running, by way of `ShardedModel.backward`
        self.placeholder = torch.empty(0).as_subclass(_Placeholder)
        self.placeholder.weight = self

    def initial_values(self) -> Tensor:
        """Its values on the device, to be overwritten with the first rank's."""
        if isinstance(self.original, AbsentParameter):
            return torch.empty(self.original.shape, dtype=self.original.dtype, device=self.device)
        return self.original.detach().to(self.device).contiguous()

    def set_sharded(self, sharded: Tensor) -> None:
        """Take this DTensor for the parameter, and free the original's memory."""
        assert isinstance(sharded, DTensor)
        vars(sharded).update(vars(self.original))  # the user's marks, such as one that configure_optimizers looks for
        self.sharded = sharded
        self._storage = sharded.untyped_storage()
        self.original.grad = None
        if isinstance(self.original, AbsentParameter):
            return
        # Code that has kept the old object now computes NaN, which is better than stale values.
        filler = self.original.new_full((), torch.nan if self.original.is_floating_point() else 0)
        self.original.data = filler.expand(self.original.shape)

    def set_unsharded(self, unsharded: nn.Parameter) -> None:
        """Take this parameter for the one that steps compute with."""
        vars(unsharded).update(vars(self.original))
        self.unsharded = unsharded
        self.unsharded_data = unsharded.data
        unsharded.__class__ = _UnshardedParameter
        vars(unsharded)["weight"] = self
        if unsharded.is_floating_point() or unsharded.is_complex():  # a frozen one too, since it may thaw
            unsharded.requires_grad_().register_post_accumulate_grad_hook(self._after_gradient)

    def restore_original(self, values: Tensor) -> None:
        """Put the user's own parameter back into the model, with these values on the CPU. An absent one stays so."""
        if not isinstance(self.original, AbsentParameter):
            self.original.data = values.cpu()
        self.original.requires_grad = self.sharded.requires_grad
        self.install(self.original)

    def install(self, form: Tensor | None) -> None:
        """Put one of its forms into the model."""
        self.installed = form
        for module, name in self.places:
            if type(module).__setattr__ is nn.Module.__setattr__:  # which is slow, so go round it
                module._parameters[name] = form  # type: ignore[assignment]
            else:  # an RNN keeps a list of its weights
                setattr(module, name, form)

    @property
    def local(self) -> Tensor:
        """This rank's slice, as a plain tensor."""
        with torch.no_grad():
            return self.sharded.to_local()

    def _after_gradient(self, unsharded: Tensor) -> None:
        """Check a new gradient, and move it to the slice unless FSDP2 will."""
        if not self.in_backward:
            raise UsageError("Under fsdp a step cannot call loss.backward(). Call self.manual_backward(loss).")
        if unsharded.grad is None:
            return
        if unsharded.grad.is_sparse:
            raise UsageError(f"fsdp cannot slice the sparse gradient of {self.name}. Set sparse=False, or use ddp.")
        if self.is_averaged:
            return
        grad = tensors.sliced_like(unsharded.grad, self.sharded, self.group)
        unsharded.grad = None
        if self.sharded.grad is None:
            self.sharded.grad = grad
        else:
            self.sharded.grad = self.sharded.grad + grad

    def check_before_step(self) -> None:
        """Refuse what hooks may have done to the parameter, and a step would not see."""
        if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in (self.sharded, self.original)):
            raise UsageError(f"fsdp cannot run the gradient hook of {self.name}. Use on_after_backward, or ddp.")
        if self.sharded.untyped_storage() is not self._storage:
            raise UsageError(
                f"Something assigned to {self.name}.data, which has no effect under fsdp. Write .data.copy_(...)."
            )

    def refresh(self) -> None:
        """Bring `unsharded` up to date after an optimizer's step, or `toggle_optimizer`."""
        if not self.is_sliced:  # FSDP2 gathers the values of a sliced one
            self.unsharded_data.copy_(self.local)
        self.unsharded.requires_grad = self.sharded.requires_grad

    def changed_in_step_error(self) -> UsageError:
        return UsageError(
            f"A step changes the parameter {self.name}, and under fsdp it has only a passing copy. "
            "Change it in on_train_batch_end, or use ddp."
        )


class _UnshardedParameter(nn.Parameter):
    """Outside a backward pass, its `grad` is that of the slice.

    With manual optimisation a step reads, clips and clears gradients, and must get those that the optimizer uses.
    """

    weight: Weight

    @property
    def grad(self) -> Tensor | None:
        if self.weight.in_backward:
            return super().grad
        return self.weight.sharded.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        owner = self if self.weight.in_backward else self.weight.sharded
        Tensor.grad.__set__(owner, value)  # type: ignore[union-attr]


class _Placeholder(Tensor):
    """What a step finds in place of a block's parameter while the block is not running.

    It tells its shape, dtype and gradient. Any other use is an error that names the weight.
    """

    weight: Weight
    _is_param = True  # so that isinstance takes it for an nn.Parameter

    @classmethod
    def __torch_function__(
        cls,
        func: Any,  # a function, or the `__get__` or `__set__` of an attribute
        types: tuple[type, ...],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        name = func.__name__
        is_assignment = name == "__set__"
        if name in ("__get__", "__set__"):
            name = func.__self__.__name__
        weight = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)).weight
        if name in _ANSWERED_BY_SLICE and (not is_assignment or name == "grad"):
            return func(weight.sharded, *args[1:], **(kwargs or {}))
        raise UsageError(
            f"A step uses {weight.name} outside the forward pass of its block, where fsdp holds only a slice of it. "
            "Name blocks that leave it out, as in fsdp.blocks=[MyLayer] or FSDPStrategy(blocks=[MyLayer]). "
            "An empty list keeps all weights whole during a step."
        )


def weights_of(module: nn.Module, group: Group, device: torch.device) -> list[Weight]:
    """A `Weight` for each of the module's parameters, in their order."""
    main_dtype = _most_trained_dtype(module)
    by_id = {}
    for number, (name, parameter) in enumerate(module.named_parameters()):
        by_id[id(parameter)] = Weight(number, name, parameter, main_dtype, group, device)
    for layer in module.modules():
        for name, held in layer._parameters.items():
            if held is not None:
                by_id[id(held)].places.append((layer, name))
    return list(by_id.values())


def _most_trained_dtype(module: nn.Module) -> torch.dtype:
    """FSDP2 reduces the gradients of only one dtype, so it gets the one with the most elements to train."""
    parameters = [each for each in module.parameters() if each.requires_grad]
    if not parameters:
        parameters = list(module.parameters())
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel()
    [(dtype, _)] = sizes.most_common(1)
    return dtype
