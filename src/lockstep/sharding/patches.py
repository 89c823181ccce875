"""The places where torch takes a sharded tensor without asking `__torch_function__`. They are patched during a run."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import GetSetDescriptorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _BatchNorm

from lockstep.patches import patch
from lockstep.sharding import costs, lifetime
from lockstep.sharding.backward import gradients
from lockstep.sharding.tensor import Join, Sharded

_SETTERS = {name for name, value in vars(torch._C.TensorBase).items() if type(value) is GetSetDescriptorType}


def install(undo: ExitStack) -> None:
    """Until `undo` is closed."""
    graph = torch.autograd.graph
    patch(Tensor, "__setattr__", set_attribute, undo)
    patch(Tensor, "set_", _set_memory, undo)
    patch(nn.TransformerEncoder, "__call__", _call_encoder, undo)
    patch(nn.SyncBatchNorm, "forward", _BatchNorm.forward, undo)  # its own refuses CPUs once it finds a process group
    patch(graph, "_get_grad_fn_or_grad_acc", partial(_node_of, graph._get_grad_fn_or_grad_acc), undo)
    patch(torch._C, "_will_engine_execute_node", partial(_will_execute, torch._C._will_engine_execute_node), undo)


def set_attribute(tensor: Tensor, name: str, value: object) -> None:
    """`buffer.data = x` would give the buffer the wrapper's memory, and it has none."""
    if type(value) is Sharded and name in _SETTERS:
        value = lifetime.to_replicated(value)
    object.__setattr__(tensor, name, value)


def _set_memory(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`buffer.set_(x)` would share its memory with a passing copy."""
    if type(tensor) is Sharded:
        return tensor.set_(*args, **kwargs)
    if any(type(each) is Sharded for each in (*args, *kwargs.values())):
        args, kwargs = lifetime.to_replicated((args, kwargs))
    return torch._C.TensorBase.set_(tensor, *args, **kwargs)


def _call_encoder(encoder: nn.TransformerEncoder, *args: Any, **kwargs: Any) -> Tensor:
    """In eval mode it leaves padded positions out and returns zeros for them, but only for plain tensors."""
    may_leave_out = getattr(encoder, "use_nested_tensor", False) and not encoder.layers[0].training
    if may_leave_out and not torch.compiler.is_compiling():
        given = inspect.signature(encoder.forward).bind(*args, **kwargs).arguments
        if given.get("src_key_padding_mask") is not None and given.get("mask") is None:
            args, kwargs = lifetime.to_replicated((args, kwargs))
            with costs.uncounted():  # it takes another path under any function mode
                return nn.Module.__call__(encoder, *args, **kwargs)
    return nn.Module.__call__(encoder, *args, **kwargs)


# `register_multi_grad_hook` asks for each tensor's node, and later whether the pass will run it.


def _node_of(stock: Callable, x: Tensor) -> Node | None:
    return gradients.node_of(x) if type(x) is Sharded and x.requires_grad else stock(x)


def _will_execute(stock: Callable[[Node], bool], node: Node) -> bool:
    if not isinstance(node, Join._backward_cls):
        return stock(node)
    routes = [*(following for following, _ in node.next_functions), getattr(node, "bypass", None)]
    return any(stock(each) for each in routes if each is not None)
