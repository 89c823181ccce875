"""Keeps the ranks' weights and buffers equal.

Each rank computes replicated tensors by itself. Some of CUDA's kernels add in no fixed order, so those can differ in
the last bit, and training would amplify that. So whatever lasts, and is not a sum over all ranks, is taken from rank 0.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from lockstep.distributed.group import Group
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import version

CHECK_EVERY = 100  # batches, since reading the weights' sum waits for the GPU


class Drift:
    def __init__(self, trainer: Any, mesh: Mesh, group: Group) -> None:
        self.trainer, self.mesh, self.group = trainer, mesh, group
        self._layers = list(trainer.lightning_module.modules())
        self._weights = list(trainer.lightning_module.parameters())
        self._norms = [each for each in self._layers if isinstance(each, _BatchNorm)]
        self._batches = 0
        self._had_drifted = False  # then it may again, as under a hook that changes the gradients on one rank
        self._remember()

    def _buffers(self) -> dict[tuple, Tensor]:
        return {
            (at, name): buffer
            for at, layer in enumerate(self._layers)
            for name, buffer in layer._buffers.items()
            if type(buffer) is Tensor and buffer.layout == torch.strided and buffer.is_floating_point()
        }

    def _writes(self) -> int:
        return sum([weight._version for weight in self._weights if type(weight) is nn.Parameter])

    def _normed(self) -> int:
        """BatchNorm writes its statistics without raising their versions, but it also counts its batches."""
        return sum([version(count) for each in self._norms if (count := each.num_batches_tracked) is not None])

    def _remember(self) -> None:
        self._known = {name: (buffer, version(buffer)) for name, buffer in self._buffers().items()}
        self._known_writes, self._known_normed = self._writes(), self._normed()

    @contextmanager
    def agreed_gradients(self) -> Iterator[None]:
        """Wraps a backward pass. Weights that only ever met replicated tensors have had no all-reduce."""
        agreed = self.mesh.batch.model.agreed
        others = {at: _stamp(weight.grad) for at, weight in enumerate(self._weights) if id(weight) not in agreed}
        yield
        changed = [at for at, stamp in others.items() if stamp != _stamp(self._weights[at].grad)]
        if changed := [at for at in changed if id(self._weights[at]) not in agreed]:
            self.mesh.sync.begin_op(*changed)
            self.mesh.sync.announce(("the first rank's gradients", *changed), "the backward pass")
            self.group.share([self._weights[at].grad for at in changed])

    def report(self, is_checked: bool) -> tuple:
        """The buffers that were written to, those that were replaced, and signs of other statistics or weights."""
        written, replaced = [], []
        for name, buffer in self._buffers().items():
            known, writes = self._known.get(name, (None, 0))
            if buffer is not known:
                replaced.append((name, tuple(buffer.shape)))
            elif version(buffer) != writes:
                written.append(name)
        self._batches += 1
        is_due = is_checked or self._had_drifted or self._batches % CHECK_EVERY == 0
        weights = self._plain_weights() if is_due else []
        total = repr(sum(norm.item() for norm in torch._foreach_norm(weights))) if weights else ""
        return written, replaced, self._normed() - self._known_normed, (self._writes() - self._known_writes, total)

    def _plain_weights(self) -> list[Tensor]:
        return [each.detach() for each in self._weights if type(each) is nn.Parameter and each.is_floating_point()]

    def mend(self, reports: Sequence[tuple]) -> None:
        written, replaced, normed, signs = zip(*reports, strict=True)
        everywhere = set(replaced[0]).intersection(*replaced)
        anywhere = {name for own in replaced for name, _ in own}
        names = set().union(*written) - anywhere | {name for name, _ in everywhere}
        buffers = self._buffers() if names else {}
        tensors = [buffers[name] for name in sorted(names)]
        if len(set(normed)) > 1:  # a hook has run the model in train mode on some ranks
            tensors += [buffer for each in self._norms for buffer in each.buffers() if not is_lazy(buffer)]
        if len(set(signs)) > 1:  # they have drifted, or a hook has changed them on some ranks
            self._had_drifted = True
            states = tree_leaves([list(each.state.values()) for each in self.trainer.optimizers])
            tensors += self._plain_weights() + [each for each in states if type(each) is Tensor and each.ndim]
        self.group.share(tensors)
        if tensors or anywhere:
            self._remember()
        self._known_writes, self._known_normed = self._writes(), self._normed()


def _stamp(gradient: Tensor | None) -> Any:
    return (id(gradient), gradient._version) if type(gradient) is Tensor and not gradient.is_sparse else None
