"""Keeps the ranks' weights and buffers equal.

Each rank computes replicated tensors by itself. Some of CUDA's kernels add in no fixed order, so those can differ in
the last bit, and training would amplify that. So whatever lasts, and is not a sum over all ranks, is taken from rank 0.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from lockstep import trees
from lockstep.distributed.group import Group
from lockstep.lightning_api import pl
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import version

CHECK_EVERY = 100  # batches, since reading the weights' sum waits for the GPU

_BufferName = tuple[int, str]  # the layer's index among the module's, and the buffer's name in it


class DriftReport(NamedTuple):
    """What has happened on one rank during a training batch."""

    written: list[_BufferName]
    replaced: dict[_BufferName, tuple[int, ...]]  # with their new shapes
    norm_updates: int  # of BatchNorm's statistics
    weight_writes: int
    weight_sum: str  # the sum of the weights' norms, if it was due. As text, in which NaN equals NaN.


class Drift:
    """For one run. After each training batch, all ranks call `mend` with everyone's `report`."""

    def __init__(self, trainer: pl.Trainer, mesh: Mesh, group: Group) -> None:
        self._trainer = trainer
        self._mesh = mesh
        self._group = group
        self._layers = list(trainer.lightning_module.modules())
        self._weights = list(trainer.lightning_module.parameters())
        self._norms = [layer for layer in self._layers if isinstance(layer, _BatchNorm)]
        self._batch_count = 0
        self._had_drifted = False  # then it may again, as under a hook that changes the gradients on one rank
        self._remember_buffers()
        self._remember_counts()

    @contextmanager
    def agreed_gradients(self) -> Iterator[None]:
        """Wraps a backward pass. A weight that met no shard has had no all-reduce, and gets rank 0's gradient."""
        weights = self._weights
        all_reduced = self._mesh.batch.model.agreed  # which grows during the pass
        before = {index: _stamp(weight.grad) for index, weight in enumerate(weights) if id(weight) not in all_reduced}
        yield
        changed = [index for index, stamp in before.items() if stamp != _stamp(weights[index].grad)]
        changed = [index for index in changed if id(weights[index]) not in all_reduced]
        if changed:
            self._mesh.sync.begin_op(*changed)
            self._mesh.sync.announce(("the first rank's gradients", *changed), "the backward pass")
            self._group.broadcast_tensors([weights[index].grad for index in changed])  # type: ignore[misc]

    def report(self, is_checked: bool) -> DriftReport:
        written = []
        replaced = {}
        for name, buffer in self._buffers().items():
            known, known_version = self._known_buffers.get(name, (None, 0))
            if buffer is not known:
                replaced[name] = tuple(buffer.shape)
            elif version(buffer) != known_version:
                written.append(name)
        self._batch_count += 1
        is_sum_due = is_checked or self._had_drifted or self._batch_count % CHECK_EVERY == 0
        return DriftReport(
            written,
            replaced,
            norm_updates=self._norm_updates() - self._known_norm_updates,
            weight_writes=self._weight_writes() - self._known_weight_writes,
            weight_sum=self._weight_sum() if is_sum_due else "",
        )

    def mend(self, reports: Sequence[DriftReport]) -> None:
        """Overwrite with rank 0's whatever may differ between the ranks."""
        tensors = self._changed_buffers(reports)
        # A hook has run the model in train mode on some ranks.
        if len({report.norm_updates for report in reports}) > 1:
            tensors += [buffer for norm in self._norms for buffer in norm.buffers() if not is_lazy(buffer)]
        # The weights have drifted, or a hook has changed them on some ranks.
        if len({(report.weight_writes, report.weight_sum) for report in reports}) > 1:
            self._had_drifted = True
            tensors += self._plain_weights() + self._optimizer_states()
        self._group.broadcast_tensors(tensors)
        if tensors or any(report.replaced for report in reports):
            self._remember_buffers()
        self._remember_counts()

    def _changed_buffers(self, reports: Sequence[DriftReport]) -> list[Tensor]:
        """Return those that any rank has changed. One that was replaced counts only if all did, with one shape."""
        written = {name for report in reports for name in report.written}
        replaced = {name for report in reports for name in report.replaced}
        replaced_alike = {name for name in replaced if len({report.replaced.get(name) for report in reports}) == 1}
        names = (written - replaced) | replaced_alike
        if not names:
            return []
        buffers = self._buffers()
        return [buffers[name] for name in sorted(names)]

    def _remember_buffers(self) -> None:
        self._known_buffers = {name: (buffer, version(buffer)) for name, buffer in self._buffers().items()}

    def _remember_counts(self) -> None:
        self._known_weight_writes = self._weight_writes()
        self._known_norm_updates = self._norm_updates()

    def _buffers(self) -> dict[_BufferName, Tensor]:
        found = {}
        for index, layer in enumerate(self._layers):
            for name, buffer in layer._buffers.items():
                if type(buffer) is Tensor and buffer.layout == torch.strided and buffer.is_floating_point():
                    found[index, name] = buffer
        return found

    def _weight_writes(self) -> int:
        return sum([weight._version for weight in self._weights if type(weight) is nn.Parameter])

    def _norm_updates(self) -> int:
        """BatchNorm writes its statistics without raising their versions, but it also counts its batches."""
        counters = [norm.num_batches_tracked for norm in self._norms]
        return sum([version(counter) for counter in counters if counter is not None])

    def _weight_sum(self) -> str:
        weights = self._plain_weights()
        if not weights:
            return ""
        return repr(sum(norm.item() for norm in torch._foreach_norm(weights)))

    def _plain_weights(self) -> list[Tensor]:
        """Return the weights that every rank holds whole, which fsdp's are not."""
        plain = [weight for weight in self._weights if type(weight) is nn.Parameter]
        return [weight.detach() for weight in plain if weight.is_floating_point()]

    def _optimizer_states(self) -> list[Tensor]:
        states = trees.leaves(Tensor, [optimizer.state for optimizer in self._trainer.optimizers])
        return [state for state in states if type(state) is Tensor and state.ndim]


def _stamp(gradient: Tensor | None) -> tuple[int, int] | None:
    """Changes when a plain, dense gradient is replaced or written to."""
    if type(gradient) is not Tensor or gradient.is_sparse:
        return None
    return id(gradient), gradient._version
