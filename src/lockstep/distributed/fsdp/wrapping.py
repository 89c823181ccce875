"""Chooses the layers whose weights are gathered only while they run. All others are whole for the length of a step."""

from collections.abc import Iterator, Sequence

from torch import nn

from lockstep.messages import UsageError

LayerKind = type | str  # a class, or its name with or without its module's

SMALLEST = 2**18  # parameters. A smaller block saves next to no memory, and still costs its collectives.
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def choose(model: nn.Module, kinds: Sequence[LayerKind] | None) -> list[nn.Module]:
    """The layers that become blocks: the outermost of these kinds, or with None the model's repeated layers."""
    if kinds is None:
        layers = _repeated_layers(model, model)
    else:
        _check_kinds(model, kinds)
        layers = _layers_of_kinds(model, model, kinds)
    return list(dict.fromkeys(layers))  # a model may hold a layer twice


def _check_kinds(model: nn.Module, kinds: Sequence[LayerKind]) -> None:
    layers = [layer for layer in model.modules() if layer is not model]
    for kind in kinds:
        if not any(_is_of_kind(layer, kind) for layer in layers):
            present = sorted({type(layer).__name__ for layer in layers if _size(layer) > 0})
            raise UsageError(
                f"fsdp's blocks name {getattr(kind, '__name__', kind)}, but the model has no such layer. "
                f"Those with weights are {', '.join(present)}."
            )


def _layers_of_kinds(model: nn.Module, parent: nn.Module, kinds: Sequence[LayerKind]) -> Iterator[nn.Module]:
    for layer in parent.children():
        if any(_is_of_kind(layer, kind) for kind in kinds) and _can_be_block(model, layer):
            yield layer
        else:
            yield from _layers_of_kinds(model, layer, kinds)


def _repeated_layers(model: nn.Module, parent: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of containers such as `nn.ModuleList`.

    One that is over a quarter of the model would save little memory, so it gives way to any such members inside it.
    """
    for layer in parent.children():
        size = _size(layer)
        if size < SMALLEST:
            continue
        is_candidate = isinstance(parent, _CONTAINERS) and _can_be_block(model, layer)
        if is_candidate and size <= _size(model) / 4:
            yield layer
            continue
        inner = list(_repeated_layers(model, layer))
        if inner:
            yield from inner
        elif is_candidate:
            yield layer


def _is_of_kind(layer: nn.Module, kind: LayerKind) -> bool:
    return any(kind in (base, base.__name__, f"{base.__module__}.{base.__name__}") for base in type(layer).__mro__)


def _size(layer: nn.Module) -> int:
    return sum(parameter.numel() for parameter in layer.parameters())


def _can_be_block(model: nn.Module, layer: nn.Module) -> bool:
    """Whether the layer has weights, and its `forward` is the only way to them."""
    has_forward = type(layer).forward is not nn.Module.forward
    # A hook such as weight_norm's reads the weights before `forward`.
    if not has_forward or layer._forward_pre_hooks or _size(layer) == 0:
        return False
    inside = {id(part) for part in (*layer.modules(), *layer.parameters())}
    for other in model.modules():
        if id(other) in inside:
            continue
        for part in (*other._modules.values(), *other._parameters.values()):
            if id(part) in inside and part is not layer:  # it is shared, as a tied weight is
                return False
    return True
