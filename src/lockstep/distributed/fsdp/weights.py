"""A parameter in the forms that it takes under fsdp."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lockstep.distributed.fsdp import tensors
from lockstep.distributed.fsdp.absent import AbsentParameter
from lockstep.distributed.group import Group
from lockstep.messages import UsageError

_OF_THE_SLICE = set("shape size numel dim ndim dtype device is_cuda requires_grad grad grad_fn".split())


class Weight:
    """One parameter of the user's model, and the places where the model holds it."""

    sharded: Any  # a DTensor, which the optimizer and all code outside the steps see
    whole: nn.Parameter  # which a step computes with. FSDP2 frees its memory between uses.
    memory: Tensor  # the same, in case something points `whole` elsewhere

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
        has_rows = original.ndim > 0 and original.numel() > 0
        self.is_sliced = has_rows and (original.is_floating_point() or original.dtype == main_dtype)
        # By FSDP2. Any other gradient is summed as under ddp, and each rank keeps its slice of that.
        self.is_averaged = has_rows and original.dtype == main_dtype
        self.places: list[tuple[nn.Module, str]] = []
        self.shown: Tensor | None = original  # what those places hold
        self.device = device
        self.expects_gradient = False
        self.absent = torch.empty(0).as_subclass(_Absent)
        self.absent.weight = self

    def first_values(self) -> Tensor:
        """On the device, to be overwritten with the first rank's."""
        if isinstance(self.original, AbsentParameter):
            return torch.empty(self.original.shape, dtype=self.original.dtype, device=self.device)
        return self.original.detach().to(self.device).contiguous()

    def take_over(self, sharded: Any) -> None:
        vars(sharded).update(vars(self.original))  # marks, such as one that configure_optimizers looks for
        self.sharded, self._storage, self.original.grad = sharded, sharded.untyped_storage(), None
        if isinstance(self.original, AbsentParameter):
            return
        # This frees the memory. Code that has kept the old object computes NaN, which is better than stale values.
        filler = self.original.new_full((), torch.nan if self.original.is_floating_point() else 0)
        self.original.data = filler.expand(self.original.shape)

    def compute_with(self, whole: nn.Parameter) -> None:
        vars(whole).update(vars(self.original))
        self.whole, self.memory = whole, whole.data
        whole.__class__, whole.weight = _Whole, self  # type: ignore[attr-defined]
        if whole.is_floating_point() or whole.is_complex():  # a frozen one too, since it may thaw
            whole.requires_grad_().register_post_accumulate_grad_hook(self._take_gradient)

    def give_back(self, values: Tensor) -> None:
        if not isinstance(self.original, AbsentParameter):
            self.original.data = values.cpu()
        self.original.requires_grad = self.sharded.requires_grad
        self.show(self.original)

    def show(self, tensor: Tensor | None) -> None:
        self.shown = tensor
        for module, name in self.places:
            if type(module).__setattr__ is nn.Module.__setattr__:
                module._parameters[name] = tensor  # type: ignore[assignment]
            else:  # an RNN keeps a list of its weights
                setattr(module, name, tensor)

    @property
    def local(self) -> Tensor:
        """This rank's slice."""
        with torch.no_grad():
            return self.sharded.to_local()

    def _take_gradient(self, whole: Any) -> None:
        """Unless FSDP2 does."""
        if not self.expects_gradient:
            raise UsageError("Under fsdp a step cannot call loss.backward(). Call self.manual_backward(loss).")
        if whole.grad is not None and whole.grad.is_sparse:
            raise UsageError(f"fsdp cannot slice the sparse gradient of {self.name}. Set sparse=False, or use ddp.")
        if whole.grad is not None and not self.is_averaged:
            grad = tensors.sliced_like(whole.grad, self.sharded, self.group)
            whole.grad = None
            self.sharded.grad = grad if self.sharded.grad is None else self.sharded.grad + grad

    def check(self) -> None:
        """For what hooks may have done to the parameter, and a step would not see."""
        if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in (self.sharded, self.original)):
            raise UsageError(f"fsdp cannot run the gradient hook of {self.name}. Use on_after_backward, or ddp.")
        if self.sharded.untyped_storage() is not self._storage:
            raise UsageError(
                f"Something assigned to {self.name}.data, which has no effect under fsdp. Write .data.copy_(...)."
            )

    def refresh(self) -> None:
        """After an optimizer's step, or `toggle_optimizer`. FSDP2 gathers the values of a sliced weight."""
        if not self.is_sliced:
            self.memory.copy_(self.local)
        self.whole.requires_grad = self.sharded.requires_grad

    def changed_in_step(self) -> UsageError:
        return UsageError(
            f"A step changes the parameter {self.name}, and under fsdp it has only a passing copy. "
            "Change it in on_train_batch_end, or use ddp."
        )


class _Whole(nn.Parameter):
    """With manual optimisation a step reads, clips and clears gradients. Those are the slice's, as in a hook."""

    weight: Weight

    @property
    def grad(self) -> Any:
        return super().grad if self.weight.expects_gradient else self.weight.sharded.grad

    @grad.setter
    def grad(self, value: Any) -> None:
        Tensor.grad.__set__(self if self.weight.expects_gradient else self.weight.sharded, value)  # type: ignore[union-attr]


class _Absent(Tensor):
    """What a step finds in place of a block's parameter while the block is not running."""

    weight: Weight
    _is_param = True  # so that isinstance takes it for an nn.Parameter

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = function.__self__.__name__ if function.__name__ in ("__get__", "__set__") else function.__name__
        weight = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)).weight
        if name in _OF_THE_SLICE and (function.__name__ != "__set__" or name == "grad"):
            return function(weight.sharded, *args[1:], **kwargs or {})
        raise UsageError(
            f"A step uses {weight.name} outside the forward pass of its block, where fsdp holds only a slice of it. "
            "Name blocks that leave it out, as in fsdp.blocks=[MyLayer] or FSDPStrategy(blocks=[MyLayer]). "
            "An empty list keeps all weights whole during a step."
        )
