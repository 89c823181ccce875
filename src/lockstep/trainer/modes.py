"""Train and eval mode.

A loaded network arrives in eval mode and must train in train mode. A teacher arrives in eval mode and must stay so.
What tells them apart is their use: a network is switched when a training step calls it with gradients on, and only if
an optimizer has its weights.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from lockstep.messages import notice
from lockstep.patches import patch
from lockstep.sharding.tensor import in_custom_function

_HOOK_KEY = -2  # torch counts its own from 0, and sharding/steps.py has -1
_watching: "Modes | None" = None  # during a training step


class Modes:
    """The modes of a module's parts during one `fit`."""

    def __init__(self, module: nn.Module, optimizers: Iterable[torch.optim.Optimizer], undo: ExitStack) -> None:
        self.module = module
        self._parents = {child: parent for parent in module.modules() for child in parent.children()}
        self._waiting: set[nn.Module] = set()  # parts that arrived in eval mode, and may yet turn out to be trained
        self._switched: set[nn.Module] = set()  # those that have turned out so, and are now in train mode
        self._held: set[nn.Module] = set()  # waiting parts on which the user has called `eval()` since
        self._resting: set[nn.Module] = set()  # waiting parts that this step has called without gradients
        self._is_first_step = True
        self._inner_depth = 0  # see `_inner_calls`
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._start({id(weight) for group in groups for weight in group["params"]})
        if self._waiting:
            self._listen_to_eval(undo)

    def _start(self, optimized: set[int]) -> None:
        """Set the modes for the first step, and find the parts that wait. `optimized` are the ids of weights."""
        in_eval = {part for part in self.module.modules() if not part.training}
        # Some parts override `train`, to keep their own layers in eval mode.
        if in_eval or any(type(part).train is not nn.Module.train for part in self.module.modules()):
            self.module.train()
        training_at_once = {self.module}  # of `in_eval`
        for part, parent in self._parents.items():
            if part not in in_eval or not part.training:
                continue
            weights = list(part.parameters())
            if parent not in in_eval and _is_layer(part):  # on purpose, as BatchNorm is during fine-tuning
                continue
            is_optimized = any(weight.requires_grad and id(weight) in optimized for weight in weights)
            if is_optimized or (not weights and parent in self._waiting):  # dropout goes with its parent
                self._waiting.add(part)
            elif not weights and parent in training_at_once:
                training_at_once.add(part)
        self._set(in_eval - training_at_once, False)

    def _listen_to_eval(self, undo: ExitStack) -> None:
        """Note the user's own calls of `eval` and `train`. One that finds a part in eval mode leaves no other trace."""
        stock_eval = nn.Module.eval
        stock_train = nn.Module.train

        def eval(part: nn.Module) -> nn.Module:
            result = stock_eval(part)
            if part in self._waiting and not self._inner_depth:
                self._held.add(part)
            return result

        def train(part: nn.Module, mode: bool = True) -> nn.Module:
            if not self._inner_depth:
                self._note_train(part, mode)
            with self._inner_calls():
                return stock_train(part, mode)

        patch(nn.Module, "eval", eval, undo)
        patch(nn.Module, "train", train, undo)

    def _note_train(self, part: nn.Module, mode: bool) -> None:
        if mode:  # the user has decided for it
            self._waiting -= set(part.modules())
        else:  # `train(was_training)` ends an `eval()` that was meant for a moment
            self._held.discard(part)

    @contextmanager
    def _inner_calls(self) -> Iterator[None]:
        """Meanwhile a call of `train` is torch's or ours, and says nothing of what the user wants."""
        self._inner_depth += 1
        try:
            yield
        finally:
            self._inner_depth -= 1

    def _set(self, parts: set[nn.Module], mode: bool) -> None:
        """Give these parts this mode, by their own `train`. The others stay as they are, and so do those held."""
        parts = parts.difference(*(held.modules() for held in self._held))
        wanted = {part: part.training for part in self.module.modules()}
        wanted.update(dict.fromkeys(parts & wanted.keys(), mode))
        with self._inner_calls():
            for part, its_mode in wanted.items():  # parents come first, and their children then correct them
                if part.training != its_mode:
                    part.train(its_mode)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps a training step, and switches the waiting parts that it calls with gradients on."""
        global _watching
        if not self._waiting:
            yield
            return
        tables = [part._forward_pre_hooks for part in self._waiting]
        for hooks in tables:
            hooks[_HOOK_KEY] = _on_call
        _watching = self
        try:
            if self._is_first_step:
                # A compiled graph cannot switch modes, and `fullgraph=True` would refuse the break.
                with torch.compiler.set_stance("force_eager"):
                    yield
            else:
                yield
        finally:
            _watching = None
            for hooks in tables:
                hooks.pop(_HOOK_KEY, None)
        self._end_step()

    @torch.compiler.disable
    def note_call(self, part: nn.Module) -> None:
        """Called before the forward pass of each part that was waiting when the step began."""
        if part not in self._waiting:
            return
        lineage = self._lineage(part)
        if self._held.intersection(lineage):
            return
        # A reentrant checkpoint runs its first pass without gradients, inside a custom Function.
        if torch.is_grad_enabled() or (in_custom_function() and not self._resting.intersection(lineage)):
            self._switch(lineage)
        elif not in_custom_function():
            self._resting.add(part)
            if part.training and not _is_layer(part):  # it was switched along with its parent
                self._set(self._waiting.intersection(part.modules()), False)

    def _lineage(self, part: nn.Module) -> list[nn.Module]:
        """Return the part, its parent and so on up, without the module itself."""
        lineage = []
        while part in self._parents:
            lineage.append(part)
            part = self._parents[part]
        return lineage

    def _switch(self, lineage: list[nn.Module]) -> None:
        """Switch all of the outermost network at once, since code may read a part's mode before it calls the part."""
        in_eval = [part for part in lineage if part in self._waiting and not part.training]
        if in_eval:
            self._set(self._waiting.intersection(in_eval[-1].modules()), True)
            notice("A network that arrived in eval mode is being trained, so it is now in train mode.", once=True)
        self._switched |= self._waiting.intersection(lineage)
        self._waiting -= self._switched

    def _end_step(self) -> None:
        """Layers stay with the network that they were switched with. Networks that the step did not call go back."""
        along = {part for part in self._waiting if part.training}  # switched with a parent, and not called
        for part, parent in self._parents.items():
            if part in along and parent in self._switched and (_is_layer(part) or _hides_calls(parent)):
                self._switched.add(part)
        self._waiting -= self._switched
        uncalled = along - self._switched
        if uncalled:
            self._set(uncalled, False)
        self._resting.clear()
        self._is_first_step = False

    def switched(self) -> list[str]:
        """Return the names of the parts that have been switched, for a checkpoint.

        A resumed run cannot find them out again in time: a step may call a network without gradients before it trains
        it, as a GAN's does.
        """
        return [name for name, part in self.module.named_modules() if part in self._switched]

    def resume(self, switched: list[str]) -> None:
        """Switch the parts that a checkpoint names."""
        parts = dict(self.module.named_modules())
        self._switched |= self._waiting.intersection(map(parts.get, switched))
        self._set(self._waiting & self._switched, True)
        self._waiting -= self._switched
        self._is_first_step = False


def _on_call(part: nn.Module, _: tuple[object, ...]) -> None:
    """The forward pre-hook. It is a plain function, so that a step can copy or pickle the model."""
    if _watching is None:
        return
    if torch.compiler.is_compiling() and not torch.is_grad_enabled():
        return  # a teacher's compiled graph needs no break
    _watching.note_call(part)


def _is_layer(part: nn.Module) -> bool:
    """Whether it is a single layer. A network has children with weights."""
    return all(next(child.parameters(), None) is None for child in part.children())


def _hides_calls(part: nn.Module) -> bool:
    """TorchScript runs no hooks of a module's parts."""
    return isinstance(part, torch.jit.ScriptModule)
