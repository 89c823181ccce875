"""Reads sharded tensors without changing anything, while a debugger has stopped this rank.

The other ranks have gone on, so no collective can be used, and no tensor may become replicated here alone. A call gets
whole copies instead, which `BatchState.peek` fetches. See distributed/debugger.py.
"""

from torch import Tensor
from torch.utils._pytree import tree_map_only

from lockstep.messages import UsageError
from lockstep.sharding.calls import Args, Kwargs, TorchFunction
from lockstep.sharding.communication import collectives, transport
from lockstep.sharding.tensor import Sharded


def name_of(x: Sharded) -> str:
    """A name that is the same on every rank, and changes when the tensor is written to."""
    return f"tensor {x.serial} {x.op_hash}"


def whole_copy(x: Sharded) -> Tensor:
    """The tensor's whole value, without a collective."""
    if x.replicated is not None:
        return x.replicated.detach()
    peek = x.partition.mesh.batch.peek
    assert peek is not None
    local_shards = [shard.detach() for shard in x.local_shards]
    all_shards = peek(name_of(x), local_shards)
    return transport.assemble(all_shards, collectives.gather_spec(x))


def call(func: TorchFunction, args: Args, kwargs: Kwargs, writes: bool) -> object:
    """Run a call on whole copies. `writes` says that it writes to its first argument."""
    if writes and type(args[0]) is Sharded:
        raise refusal()
    args, kwargs = tree_map_only(Sharded, whole_copy, (args, kwargs))
    return func(*args, **kwargs)


def refusal() -> UsageError:
    return UsageError("At a breakpoint, the batch's tensors can be read but not changed. Work on tensor.clone().")
