"""Hashes of samples, by which ranks and runs compare their data. Checkpoints hold some, so they must never change."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from numbers import Number

import numpy as np
import torch
from torch.utils._pytree import SequenceKey, keystr, tree_flatten_with_path, tree_leaves

OBJECT_DEPTH = 2  # how many levels of other objects' attributes a fingerprint covers


def fingerprint(value: object) -> str:
    """Return a hash that is equal in all processes for equal tensors, arrays, pictures, numbers and text.

    They may be nested in containers, and in the attributes of other objects.
    """
    digest = hashlib.blake2b(digest_size=8)
    for content in _contents(value, OBJECT_DEPTH):
        digest.update(content)
    return digest.hexdigest()


def _contents(value: object, depth: int) -> Iterator[bytes]:
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            with suppress(RuntimeError):  # a sparse tensor has no plain bytes
                flat = leaf.detach().cpu().flatten().contiguous()
                yield flat.view(torch.uint8).numpy().tobytes()
        elif isinstance(leaf, str | bytes | Number):
            yield repr(leaf).encode()
        elif hasattr(type(leaf), "__array_interface__"):  # an array or a PIL image
            array = np.asarray(leaf)
            if array.dtype.hasobject:  # its bytes are addresses
                yield repr(array.tolist()).encode()
            else:
                yield array.tobytes()
        elif depth:
            yield from _contents(getattr(leaf, "__dict__", None), depth - 1)


def leaves_by_field(samples: Iterable[object]) -> dict[str, list[object]]:
    """Return the samples' values by the path of their field, such as "[1]" or "['label']".

    An inner list is one field, since its single items could agree by chance.
    """
    fields = defaultdict(list)
    for sample in samples:
        for path, leaf in tree_flatten_with_path(sample)[0]:
            inner_keys = [key for key in path[1:] if not isinstance(key, SequenceKey)]
            fields[keystr((*path[:1], *inner_keys))].append(leaf)
    return fields
