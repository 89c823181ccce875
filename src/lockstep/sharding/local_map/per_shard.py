"""`lockstep.per_shard`: decides for each call whether the function runs on the shards or on the whole batch."""

from collections.abc import Callable
from typing import Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from lockstep.messages import UsageError, notice
from lockstep.sharding import batch_state, transforms
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.lines import user_line
from lockstep.sharding.local_map import boundary, rehearsal
from lockstep.sharding.local_map.arguments import Arguments, map_arguments
from lockstep.sharding.mesh import Mesh

Params = ParamSpec("Params")
Result = TypeVar("Result")


class _CallKind(NamedTuple):
    """Calls that are alike in all this share one rehearsal."""

    line: str
    function_name: str
    split_leaves: tuple[bool, ...]  # an argument's length decides whether it is split, so this can vary
    is_training: bool
    is_grad_enabled: bool

    @classmethod
    def of(cls, mesh: Mesh, function: object, arguments: Arguments) -> "_CallKind":
        is_split = map_arguments(arguments, mesh.batch.rows, on_rows=lambda _: True, on_other=lambda _: False)
        return cls(
            line=user_line(),
            function_name=name_of(function),
            split_leaves=tuple(tree_leaves(is_split)),
            is_training=mesh.batch.model.module.training,
            is_grad_enabled=torch.is_grad_enabled(),
        )


class PerShard(Generic[Params, Result]):
    """What `per_shard` returns. The loaders know a collate function by this class."""

    def __init__(self, function: Callable[Params, Result]) -> None:
        self.function = function

    def __get__(self, instance: object, owner: type) -> "PerShard[..., Result]":
        """Bind the function, so that `per_shard` can decorate a method."""
        if not hasattr(self.function, "__get__"):
            return self
        return PerShard(self.function.__get__(instance, owner))

    @torch.compiler.disable
    def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> Result:
        mesh = batch_state.current
        if mesh is None or mesh.batch.in_per_shard or mesh.batch.rows < 2 or transforms.are_active(mesh):
            return self.function(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        kind = _CallKind.of(mesh, self.function, arguments)
        runs_on_shards = mesh.batch.model.verdicts
        try:
            if kind not in runs_on_shards:
                if mesh.rehearse:
                    rehearsal.rehearse(mesh, self.function, arguments)
                runs_on_shards[kind] = True
            if runs_on_shards[kind]:
                return boundary.on_shards(mesh, self.function, arguments)
        except NeedsWhole as reason:
            runs_on_shards[kind] = False
            give_up(mesh, f"{kind.function_name} at {kind.line}", str(reason))
        return self.function(*args, **kwargs)


def per_shard(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Declare that a function treats each sample alone, so that each device may run it on its own samples.

    It gets plain tensors, and the items of lists, of one shard. Tensors come back as rows, lists end to end, and a
    scalar as a mean over rows. This changes only the speed: a function that looks across samples runs whole.
    """
    return PerShard(function)


def name_of(function: object) -> str:
    """Return a function's name for a message. It may be a `partial` or a callable object."""
    function = getattr(function, "func", function)
    return getattr(function, "__qualname__", type(function).__name__)


def give_up(mesh: Mesh, what: str, reason: str) -> None:
    """Tell the user that a function has to run on the whole batch. With `strict`, that is an error."""
    problem = f"per_shard cannot run {what} on one shard at a time, since {reason}."
    if mesh.strict:
        raise UsageError(f"{problem} Change the function, or call it without per_shard.")
    notice(f"{problem} It runs on the whole batch, which gives the right result more slowly.", once=True)
