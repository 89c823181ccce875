import weakref
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pytest
import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from lockstep import trees


class Pair(NamedTuple):
    first: object
    second: object


@dataclass(frozen=True)
class Frozen:
    first: object
    second: object

    @cached_property
    def total(self):
        return self.first + self.second


@dataclass(slots=True)
class Slotted:
    first: object
    second: object


class HandWritten(MutableMapping):
    def __init__(self, first, second):
        self.content = {"first": first, "second": second}

    def __getitem__(self, key):
        return self.content[key]

    def __setitem__(self, key, value):
        self.content[key] = value

    def __delitem__(self, key):
        del self.content[key]

    def __iter__(self):
        return iter(self.content)

    def __len__(self):
        return len(self.content)


CONTAINERS = {
    "list": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b),
    "deque": lambda a, b: deque([a, b]),
    "dict": lambda a, b: {"b": a, "a": b},
    "ordered dict": lambda a, b: OrderedDict(b=a, a=b),
    "default dict": lambda a, b: defaultdict(list, b=a, a=b),
    "user dict": lambda a, b: UserDict(b=a, a=b),
    "read-only mapping": lambda a, b: MappingProxyType({"b": a, "a": b}),
    "hand-written mapping": HandWritten,
    "named tuple": Pair,
    "frozen dataclass": Frozen,
    "dataclass with slots": Slotted,
}


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_a_map_keeps_the_containers_class_and_leaves_the_original_alone(make):
    tree = make(1.0, make("text", 2.0))
    mapped = trees.map_leaves(float, lambda x: -x, tree)
    assert type(mapped) is type(tree)
    assert mapped == make(-1.0, make("text", -2.0))
    assert trees.leaves(float, tree) == [1.0, 2.0]


def test_containers_in_which_nothing_changes_stay_the_same_objects():
    tree = {"names": ["a", "b"], "steps": range(3), "bytes": b"ab", "class": Frozen, "values": [1.0]}
    mapped = trees.map_leaves(float, lambda x: -x, tree)
    assert [key for key in tree if mapped[key] is not tree[key]] == ["values"]
    assert trees.map_leaves(float, lambda x: x, tree) is tree


def test_a_copy_shares_the_leaves_and_no_container():
    tree = {"empty": [], "pair": Pair([torch.ones(1)], None)}
    copied = trees.copy_containers(tree)
    copied["empty"].append(1)
    assert copied["pair"].first.pop() is tree["pair"].first[0]
    assert tree["empty"] == []


def test_a_map_lets_go_of_its_function_without_the_garbage_collector():
    scale = torch.ones(1)
    reference = weakref.ref(scale)
    trees.map_leaves(float, scale.mul, [[1.0]])
    del scale
    assert reference() is None


def test_a_state_dict_keeps_its_metadata():
    state = nn.BatchNorm1d(2).state_dict()
    assert trees.map_leaves(Tensor, Tensor.clone, state)._metadata == state._metadata


def test_a_cached_property_follows_the_new_fields():
    tree = Frozen(1.0, 2.0)
    assert tree.total == 3.0
    assert trees.map_leaves(float, lambda x: -x, tree).total == -3.0


def test_a_path_has_the_keys_indices_and_field_names():
    mapped = trees.map_with_path(float, lambda _, path: path, {"state": [1.0, Frozen(None, 2.0)]})
    assert mapped == {"state": [("state", 0), Frozen(None, ("state", 1, "second"))]}


def test_a_container_of_the_wanted_kind_is_not_opened():
    assert trees.leaves((Pair, float), [Pair(1.0, 2.0), 3.0]) == [Pair(1.0, 2.0), 3.0]


def test_is_leaf_keeps_a_config_from_being_read():
    tree = {"config": DictConfig({"rate": "${missing}"}), "value": 1.0}

    def is_config(node):
        return isinstance(node, DictConfig)

    assert trees.leaves(float, tree, is_config) == [1.0]
    assert trees.map_leaves(float, lambda x: -x, tree, is_config)["config"] is tree["config"]


@pytest.mark.parametrize("if_unsure", [False, True])
@pytest.mark.parametrize(
    ("parts", "rows", "expected"),
    [
        ([Pair(1, 2)], [2], True),
        ([[1, 2], [3]], [2, 1], False),
        ([[torch.ones(3), torch.ones(3)]], [3], True),
        ([[torch.ones(2), torch.ones(2)], [torch.ones(1), torch.ones(1)]], [2, 1], True),
        ([[torch.ones(2, 5), torch.ones(2)]], [2], True),
        ([[np.ones(2), np.ones(2, dtype=int)]], [2], True),
        ([[torch.ones(2), ("a", "b")]], [2], True),
        ([["ab", "cd"]], [2], False),
        ([[torch.ones(2, 4), None]], [2], False),
        ([[torch.ones(2, 4), torch.ones(2, 4)], [torch.ones(2, 4), torch.ones(5, 4)]], [2, 2], False),
        ([[torch.ones(2, 4), torch.ones(2, 4)]], [2], None),
        ([[torch.ones(3, 8, 8), torch.ones(3, 9, 9), torch.ones(3, 7, 7)]], [3], None),
    ],
)
def test_fields_are_told_from_rows(parts, rows, expected, if_unsure):
    assert trees.holds_fields(parts, rows, if_unsure=if_unsure) is (if_unsure if expected is None else expected)
