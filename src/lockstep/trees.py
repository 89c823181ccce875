"""Walks over the user's containers: batches, a step's outputs and checkpoints.

A tree is any nesting of mappings, lists, tuples, deques and dataclasses. All else in it is a leaf.

    leaves(Tensor, batch)                           # its tensors, in order
    map_leaves(Tensor, Tensor.cpu, batch)           # the batch with each tensor replaced
    map_with_path(Tensor, function, checkpoint)     # the same, with `function(tensor, ("state_dict", "bias"))`
    holds_fields([batch], [rows], if_unsure=False)  # whether a list is `[inputs, labels]` or `[sample, sample]`

A map never changes the tree that it is given. It copies the containers in which a leaf changes, with their class and
attributes. The others stay the same objects, so the result is not a snapshot: `copy_containers` makes one.

Use these in place of Lightning's `apply_to_collection`, which skips frozen dataclasses, fails on a `range` and drops a
state dict's `_metadata`. torch's pytree knows only registered classes, which suits the arguments of a torch function.
"""

import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, TypeVar

__all__ = ["KeyPath", "holds_fields", "leaves", "map_leaves", "map_with_path"]

Tree = TypeVar("Tree")
Leaf = TypeVar("Leaf")
KeyPath = tuple[Hashable, ...]  # the keys, indices and field names that lead to a leaf
IsLeaf = Callable[[object], bool]

_LISTS = (list, deque, UserList)
_SEQUENCES = (tuple, *_LISTS)
_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})


def leaves(kind: type[Leaf] | tuple[type[Leaf], ...], tree: object, is_leaf: IsLeaf | None = None) -> list[Leaf]:
    """Return the tree's instances of `kind`, in the order in which a map visits them. See `map_with_path`."""
    if isinstance(tree, kind):
        return [tree]
    found: list[Leaf] = []
    for _, child in _children(tree, is_leaf) or ():
        found += leaves(kind, child, is_leaf)
    return found


def map_leaves(
    kind: type[Leaf] | tuple[type[Leaf], ...],
    function: Callable[[Leaf], object],
    tree: Tree,
    is_leaf: IsLeaf | None = None,
) -> Tree:
    """Return the tree with `function(leaf)` in place of each instance of `kind`. See `map_with_path`."""
    return map_with_path(kind, lambda leaf, _: function(leaf), tree, is_leaf)


def map_with_path(
    kind: type[Leaf] | tuple[type[Leaf], ...],
    function: Callable[[Leaf, KeyPath], object],
    tree: Tree,
    is_leaf: IsLeaf | None = None,
) -> Tree:
    """Return the tree with `function(leaf, path)` in place of each instance of `kind`.

    An instance of `kind` is not opened, even if it is a container. Nor is a container for which `is_leaf` is true.
    Pass that for a checkpoint: its hyperparameters may be an OmegaConf mapping, which can raise when it is read.
    """
    return _map(kind, function, tree, is_leaf, path=())


def _map(
    kind: type[Leaf] | tuple[type[Leaf], ...],
    function: Callable[[Leaf, KeyPath], object],
    node: object,
    is_leaf: IsLeaf | None,
    path: KeyPath,
) -> Any:
    # Not a closure: one that calls itself is a reference cycle, which would keep `function`'s tensors alive.
    if isinstance(node, kind):
        return function(node, path)
    changed = {}
    for key, child in _children(node, is_leaf) or ():
        mapped = _map(kind, function, child, is_leaf, (*path, key))
        if mapped is not child:
            changed[key] = mapped
    return with_children(node, changed) if changed else node


def copy_containers(tree: Tree) -> Tree:
    """Return a tree with the same leaves in new containers, for code that may change those."""
    children = _children(tree, None)
    if children is None:
        return tree
    return with_children(tree, {key: copy_containers(child) for key, child in children})


def _children(node: object, is_leaf: IsLeaf | None) -> Iterable[tuple[Hashable, object]] | None:
    """Return a container's items, each with its key, index or field name. None for a leaf."""
    if type(node) in _SCALARS:  # the checks below are slow for a long list of numbers
        return None
    if is_leaf is not None and is_leaf(node):
        return None
    if isinstance(node, _SEQUENCES):
        return enumerate(node)
    if isinstance(node, Mapping):
        return node.items()
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        return [(name, getattr(node, name)) for name in names if hasattr(node, name)]
    return None


def with_children(container: Any, changed: Mapping[Any, object]) -> Any:
    """Return a copy of one container, with the items in `changed` replaced. Those go by key, index or field name."""
    if isinstance(container, tuple):
        items = [changed.get(index, item) for index, item in enumerate(container)]
        make: Callable[..., object] = type(container)
        return make(*items) if hasattr(container, "_fields") else make(items)
    if isinstance(container, (MutableMapping, *_LISTS)):
        result = _copy_for_writing(container)
        for key, item in changed.items():
            result[key] = item
        return result
    if isinstance(container, Mapping):
        return type(container)({**container, **changed})  # type: ignore[call-arg]

    instance = copy(container)
    for name, item in changed.items():
        object.__setattr__(instance, name, item)  # the dataclass may be frozen
    for name, attribute in vars(type(instance)).items():
        if isinstance(attribute, cached_property):  # it was computed from the old fields
            vars(instance).pop(name, None)
    return instance


def _copy_for_writing(container: Tree) -> Tree:
    """Return a shallow copy whose items can be set without changing the original's."""
    result = copy(container)
    if isinstance(container, dict | list) or hasattr(type(container), "__copy__"):
        return result
    # A hand-written mapping keeps its items in an attribute, which `copy` shares with the original.
    for name, attribute in getattr(result, "__dict__", {}).items():
        if isinstance(attribute, dict):
            vars(result)[name] = copy(attribute)
    return result


def holds_fields(parts: Sequence[Sequence[object]], rows: Sequence[int], *, if_unsure: bool) -> bool:
    """Whether a list or tuple holds fields, like `[inputs, labels]`, and not rows, with an item for each sample.

    `parts` are its values in one or more batches or shards, and `rows` are their numbers of samples. The first line
    that applies decides:

        a named tuple                                                    fields
        its length differs between the parts                             rows
        its length is not the number of samples                          fields
        every item has a row for each sample, and they differ in kind    fields: `[pictures, labels]` of two samples
        some item does not have a row for each sample                    rows
        otherwise                                                        `if_unsure`

    Nothing tells the last case apart: two tensors of shape (2, 4) may be two fields, or two samples' boxes. The caller
    says which mistake costs it less.
    """
    first = parts[0]
    if hasattr(first, "_fields"):
        return True
    if any(len(part) != len(first) for part in parts):
        return False
    if any(count != len(first) for count in rows):
        return True
    if _all_have_rows(first) and len({_kind_of(item) for item in first}) > 1:
        return True
    return if_unsure and all(_all_have_rows(part) for part in parts)


def _all_have_rows(items: Sequence[object]) -> bool:
    """Whether each item is as long as the list, which has as many items as there are samples."""
    return all(_length_of(item) == len(items) for item in items)


def _length_of(item: object) -> int | None:
    if isinstance(item, list | tuple):
        return len(item)
    shape = getattr(item, "shape", ())
    return shape[0] if isinstance(shape, tuple) and shape else None  # a sample of the user's may have any `shape`


def _kind_of(item: object) -> tuple[int, object] | type:
    """What all samples of one field have in common. Their sizes may differ, as those of pictures do."""
    shape = getattr(item, "shape", None)
    if isinstance(shape, tuple):
        return len(shape), getattr(item, "dtype", None)
    return type(item)
