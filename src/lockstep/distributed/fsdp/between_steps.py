"""Lets a hook or a callback call any part of a sliced model, on any rank.

FSDP2 gathers only when all ranks make the same call, and outside a step one rank may be alone in wanting the weights.
So that rank sends a request, and the others join the gather at their next exchange. See Note [Outside a step].
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lockstep.distributed.fsdp.block import Block
from lockstep.distributed.group import Group

_REQUEST = "weights"


class BlockServer:
    """Gathers a block when any rank asks for it, until `close`. `blocks` are in the same order on all ranks."""

    def __init__(self, blocks: list[Block], root: Block, group: Group) -> None:
        self._blocks = blocks
        self._root = root
        self._group = group
        self._wanted: Block | None = None  # the block that this rank is waiting for
        self._hooks = ExitStack()
        group.servers[_REQUEST] = self._serve

    def close(self) -> None:
        self.stop_watching_calls()
        self._group.servers.pop(_REQUEST, None)

    @contextmanager
    def gathered(self, block: Block) -> Iterator[None]:
        """Meanwhile the model on this rank has the block's whole weights."""
        self._wanted = block
        self._group.request(_REQUEST, self._blocks.index(block))
        self._wanted = None
        try:
            with block.installed():
                yield
        finally:
            block.reshard()
            block.differences.clear()

    def _serve(self, numbers: list[int]) -> None:
        """All ranks run this together. A rank keeps a block only if it has asked for it, or is using it already."""
        for number in sorted(set(numbers)):
            block = self._blocks[number]
            was_unsharded = block.is_unsharded
            block.reshard()  # so that every rank joins the gather
            block.unshard()
            if not was_unsharded and block is not self._wanted:
                block.reshard()

    def watch_calls(self) -> None:
        """From now on, gather the root block for the outermost call of any module with sliced weights.

        The call runs without gradients. The other blocks' layers ask for their own weights.
        """
        outermost: nn.Module | None = None
        during_call = ExitStack()

        def before_call(module: nn.Module, _arguments: object) -> None:
            nonlocal outermost
            if outermost is None and any(isinstance(each, DTensor) for each in module.parameters()):
                outermost = module
                during_call.enter_context(torch.no_grad())
                during_call.enter_context(self.gathered(self._root))

        def after_call(module: nn.Module, *_: object) -> None:
            nonlocal outermost
            if module is outermost:
                outermost = None
                during_call.close()

        self._hooks.callback(register_module_forward_pre_hook(before_call).remove)
        self._hooks.callback(register_module_forward_hook(after_call, always_call=True).remove)

    def stop_watching_calls(self) -> None:
        self._hooks.close()
