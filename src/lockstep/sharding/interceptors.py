"""Intercepts the calls in which torch takes a sharded tensor without asking `__torch_function__`."""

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
from lockstep.sharding import lifetime
from lockstep.sharding.backward.routes import node_of
from lockstep.sharding.costs.work_counter import uncounted
from lockstep.sharding.tensor import Join, Sharded

# `data`, `grad` and the other attributes of a tensor that are implemented in C++
_NATIVE_ATTRIBUTES = {name for name, value in vars(torch._C.TensorBase).items() if type(value) is GetSetDescriptorType}


def install(undo: ExitStack) -> None:
    """Patch torch until `undo` is closed."""
    patch(Tensor, "__setattr__", set_attribute, undo)
    patch(Tensor, "set_", _set_memory, undo)
    patch(nn.TransformerEncoder, "__call__", _call_encoder, undo)

    # The rule for batch norm already uses the whole batch. SyncBatchNorm's own code refuses CPUs in a process group.
    patch(nn.SyncBatchNorm, "forward", _BatchNorm.forward, undo)

    # `register_multi_grad_hook` asks for each tensor's node, and later whether the backward pass will run that node.
    graph = torch.autograd.graph
    patch(graph, "_get_grad_fn_or_grad_acc", partial(_node_of, graph._get_grad_fn_or_grad_acc), undo)
    patch(torch._C, "_will_engine_execute_node", partial(_will_execute, torch._C._will_engine_execute_node), undo)


def set_attribute(tensor: Tensor, name: str, value: object) -> None:
    """`Tensor.__setattr__`. With torch's, `buffer.data = x` would take the memory of a wrapper, which has none."""
    if type(value) is Sharded and name in _NATIVE_ATTRIBUTES:
        value = lifetime.to_replicated(value)
    object.__setattr__(tensor, name, value)


def _set_memory(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`Tensor.set_`. With torch's, `buffer.set_(x)` would share its memory with a temporary copy of `x`."""
    if type(tensor) is Sharded:
        return tensor.set_(*args, **kwargs)
    if any(type(value) is Sharded for value in (*args, *kwargs.values())):
        args, kwargs = lifetime.to_replicated((args, kwargs))
    return torch._C.TensorBase.set_(tensor, *args, **kwargs)


def _call_encoder(encoder: nn.TransformerEncoder, *args: object, **kwargs: object) -> Tensor:
    """`TransformerEncoder.__call__`.

    In eval mode, torch's fast path skips padded positions and returns zeros for them. It is taken only for plain
    tensors, so a sharded batch has to be replicated to get one device's result.
    """
    may_skip_padding = getattr(encoder, "use_nested_tensor", False) and not encoder.layers[0].training
    if may_skip_padding and not torch.compiler.is_compiling():
        arguments = inspect.signature(encoder.forward).bind(*args, **kwargs).arguments
        if arguments.get("src_key_padding_mask") is not None and arguments.get("mask") is None:
            args, kwargs = lifetime.to_replicated((args, kwargs))
            with uncounted():  # any TorchFunctionMode turns the fast path off
                return nn.Module.__call__(encoder, *args, **kwargs)
    return nn.Module.__call__(encoder, *args, **kwargs)


def _node_of(stock: Callable[[Tensor], Node | None], x: Tensor) -> Node | None:
    if type(x) is not Sharded or not x.requires_grad:
        return stock(x)
    node = node_of(x)
    if isinstance(node, Join._backward_cls):  # older releases of torch forget its edges once `x` has another node
        node.shard_nodes = [next_node for next_node, _ in node.next_functions]
    return node


def _will_execute(stock: Callable[[Node], bool], node: Node) -> bool:
    """Gradients flow past a `Join`, so it counts as run if a node of its shards or of its replicated tensor is."""
    if not isinstance(node, Join._backward_cls):
        return stock(node)
    shard_nodes = getattr(node, "shard_nodes", None) or [next_node for next_node, _ in node.next_functions]
    routes = [*shard_nodes, getattr(node, "bypass", None)]  # the latter is set by views.py
    return any(stock(route) for route in routes if route is not None)
