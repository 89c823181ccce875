"""Runs a function on whole tensors, on every rank. That is slower than a rule, and always right."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.sharding import identity, lifetime, peeking, views
from lockstep.sharding.batch_state import Loan
from lockstep.sharding.calls import Args, Kwargs, TorchFunction, Traits, traits_of
from lockstep.sharding.communication.collectives import all_gather, full_tensor
from lockstep.sharding.lines import user_line
from lockstep.sharding.memory import Geometry
from lockstep.sharding.tensor import Sharded, in_custom_function, natively, version


class _Location(NamedTuple):
    """Where a tensor's values are."""

    storage: UntypedStorage
    geometry: Geometry

    @classmethod
    def of(cls, x: Tensor) -> "_Location":
        return cls(x.untyped_storage(), Geometry.of(x))


def run_replicated(func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """Call a function with whole tensors in place of the sharded ones.

    A tensor that the function only reads is gathered into a temporary copy, and stays sharded. One that it writes to,
    or returns a view of, is replicated for good. See Note [Views and writes].
    """
    traits = traits_of(func)
    sharded = {id(x): x for x in tree_leaves((args, kwargs)) if type(x) is Sharded}
    if not sharded:  # it is inside an object that we cannot open, and will come back through `run_operator`
        with natively():
            return func(*args, **kwargs)
    operands = list(sharded.values())
    batch = operands[0].partition.mesh.batch
    if batch.peek is not None:
        return peeking.call(func, args, kwargs, traits.writes)
    if not batch.in_step:
        lifetime.touch(operands)

    targets = operands if traits.rebinds_memory else _targets(traits, args, kwargs)
    for x in targets:
        views.make_replicated(x)
    wholes = {id(x): _whole(x) for x in operands}
    versions_before = {key: version(whole) for key, whole in wholes.items()}
    locations_before = [_Location.of(wholes[id(x)]) for x in targets]

    whole_args, whole_kwargs = tree_map_only(Sharded, lambda x: wholes[id(x)], (args, kwargs))
    result = func(*whole_args, **whole_kwargs)

    # The function may have written to a temporary copy, or returned a view of one, although its name did not say so.
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    for x in operands:
        if x.replicated is not None:
            continue
        copy = wholes[id(x)]
        is_written = version(copy) != versions_before[id(x)]
        if is_written:
            x.copy_(copy)
        if result is not copy and any(views.is_alias(output, copy) for output in outputs):
            # The result must be a view of x itself, so replicate x and repeat the call. A write must not be repeated.
            root_value = copy.detach() if x.source is None else None
            views.make_replicated(x, root_value)
            if not is_written:
                return run_replicated(func, args, kwargs)

    for x, location_before in zip(targets, locations_before, strict=True):
        whole = wholes[id(x)]
        if _Location.of(whole) != location_before:
            identity.follow_replicated(x)
        elif version(whole) != versions_before[id(x)] or in_custom_function():
            views.written(x)

    for x in operands:
        if result is wholes[id(x)]:  # as `x.add_(1)` returns x itself
            return x
    return result


def _targets(traits: Traits, args: Args, kwargs: Kwargs) -> list[Sharded]:
    """The sharded arguments that a call says it will write to, or whose memory it hands out."""
    if "out" in kwargs:
        written = kwargs["out"]
    elif traits.writes or traits.exposes_memory or kwargs.get("inplace"):
        written = args[:1]
    else:
        return []
    return [x for x in tree_leaves(written) if type(x) is Sharded]


def _whole(x: Sharded) -> Tensor:
    if x.replicated is None:
        return full_tensor(x)
    return views.refresh_link(x)


def run_operator(func: torch._ops.OpOverload, args: Args, kwargs: Kwargs, sharded: list[Sharded]) -> object:
    """`run_replicated` for an ATen operator, below autograd. `sharded` are the sharded tensors among its arguments.

    The operator's schema says which arguments it writes to or returns views of.
    """
    wholes = {}
    for x in sharded:
        whole = all_gather(x) if x.replicated is None else x.replicated
        wholes[id(x)] = whole.detach()
    whole_args, whole_kwargs = tree_map_only(Sharded, lambda x: wholes[id(x)], (args, kwargs))
    result = func(*whole_args, **whole_kwargs)

    for position, parameter in enumerate(func._schema.arguments):
        if parameter.alias_info is None:
            continue
        argument = args[position] if position < len(args) else kwargs.get(parameter.name)
        for x in tree_leaves(argument):
            if type(x) is not Sharded:
                continue
            whole = wholes[id(x)]
            if parameter.alias_info.is_write:
                _write_back(x, whole)
                if result is whole:
                    result = x
            elif x.replicated is None:
                # The result is a view of the copy. A write to it would be lost, so the step's end looks for one.
                x.partition.mesh.batch.lent.append(Loan(whole, whole.clone(), user_line()))
    return result


def _write_back(x: Sharded, whole: Tensor) -> None:
    """Pass on to `x` what an operator has written to its whole form."""
    if x.replicated is None:
        torch._foreach_copy_(x.local_shards, x.partition.local_slices(whole, x.shard_dim))
    views.written_outside(x)
