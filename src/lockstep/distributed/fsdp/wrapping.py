"""Chooses the layers whose weights are gathered only while they run. All others are whole for the length of a step."""

from collections.abc import Iterator, Sequence

from torch import nn

from lockstep.messages import UsageError

SMALLEST = 2**18  # parameters. A smaller block saves next to no memory, and still costs its collectives.
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def choose(model: nn.Module, kinds: Sequence[type | str] | None) -> list[nn.Module]:
    """The outermost layers of these classes, given as such or by name. None looks for the model's repeated layers."""
    if kinds is None:
        return list(dict.fromkeys(_repeated(model, model)))
    for kind in kinds:
        if not any(_is(layer, kind) for layer in model.modules() if layer is not model):
            present = sorted({type(layer).__name__ for layer in model.modules() if layer is not model and _size(layer)})
            raise UsageError(
                f"fsdp's blocks name {getattr(kind, '__name__', kind)}, but the model has no such layer. "
                f"Those with weights are {', '.join(present)}."
            )
    return list(dict.fromkeys(_named(model, model, kinds)))


def _named(model: nn.Module, parent: nn.Module, kinds: Sequence[type | str]) -> Iterator[nn.Module]:
    for layer in parent.children():
        if any(_is(layer, kind) for kind in kinds) and _stands_alone(model, layer):
            yield layer
        else:
            yield from _named(model, layer, kinds)


def _repeated(model: nn.Module, parent: nn.Module) -> Iterator[nn.Module]:
    """The members of lists and sequences. One that is much of the model gives way to such members inside it."""
    for layer in parent.children():
        if (size := _size(layer)) < SMALLEST:
            continue
        fits = isinstance(parent, _CONTAINERS) and _stands_alone(model, layer)
        inner = [] if fits and size <= _size(model) / 4 else list(_repeated(model, layer))
        yield from inner or [layer] * fits


def _is(layer: nn.Module, kind: type | str) -> bool:
    return any(kind in (base, base.__name__, f"{base.__module__}.{base.__name__}") for base in type(layer).__mro__)


def _size(layer: nn.Module) -> int:
    return sum(parameter.numel() for parameter in layer.parameters())


def _stands_alone(model: nn.Module, layer: nn.Module) -> bool:
    """Whether its `forward` is the only way to its weights, unlike with tied weights or weight_norm's hook."""
    if type(layer).forward is nn.Module.forward or layer._forward_pre_hooks or not _size(layer):
        return False
    inside = {id(part) for part in (*layer.modules(), *layer.parameters())}
    return not any(
        id(part) in inside and part is not layer
        for other in model.modules()
        if id(other) not in inside
        for part in (*other._modules.values(), *other._parameters.values())
    )
