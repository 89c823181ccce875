"""Every method and setter of torch.Tensor, with a sharded tensor on either side of the call, against plain torch.

Nobody has to think of a method: each is tried with every list of arguments below, and those that torch accepts count.
"""

import copy
import inspect
import pickle
import warnings
from contextlib import nullcontext
from itertools import product

import numpy as np
import pytest
import torch
from engine import one_batch, sharded, weighted_sum
from harness import CPU
from torch import Tensor
from torch.utils._pytree import tree_map

from lockstep.sharding.communication.collectives import full_tensor
from lockstep.sharding.mesh import Mesh

OTHER, SMALLER, FLAGS, INDEX = "a tensor of the same shape", "one of another shape", "a mask", "an index"
ARGUMENTS = [
    *[(), (0,), (1,), (2,), (0.5,), (True,), (False,), (0, 1), (0, 2), (1, 0, 1), (3, 5), (4, 1, 3), (2, 3)],
    *[((2, 3), (1, 2)), (torch.float32,), (abs,), (OTHER,), (SMALLER,), (FLAGS,), (OTHER, OTHER), (OTHER, 0.5)],
    *[(OTHER, max), (FLAGS, 0.5), (FLAGS, OTHER), (0, INDEX), (2, INDEX, OTHER), (0, INDEX, OTHER), (0, 0.5)],
]
VALUES = [OTHER, SMALLER, True, False, None, torch.float32]
# These tell one object from another, or a place in memory, or return memory that nobody has written to.
INCOMPARABLE = """__hash__ __dir__ __sizeof__ __getstate__ __reduce__ __reduce_ex__ __class__ __dict__ __weakref__
    __init_subclass__ __subclasshook__ __new__ _cdata data_ptr const_data_ptr _python_dispatch _version
    new new_empty new_empty_strided""".split()
REFUSED = ["output_nr"]  # see test_hazards.py
# Their rules save the deviations from the mean, so a later write through `.data` cannot spoil the gradient.
SAVE_NO_INPUT = ["std", "var"]
DESCRIPTORS = {name for name in dir(Tensor) if inspect.isdatadescriptor(inspect.getattr_static(Tensor, name))}
PUBLIC = [
    name
    for name in dir(Tensor)
    if name not in INCOMPARABLE + REFUSED and not name.startswith("__torch") and (name[0] != "_" or name.endswith("__"))
]
CONSTRUCTORS = {
    "Tensor": lambda x: Tensor(x.float()),
    "tensor": torch.tensor,
    "as_tensor": torch.as_tensor,
    "asarray": torch.asarray,
    "a list of rows": lambda x: torch.tensor([x[:, 0, 0].tolist()]),
    "Parameter": torch.nn.Parameter,
    "Variable": lambda x: torch.autograd.Variable(x, requires_grad=True),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "numpy": lambda x: torch.from_numpy(np.asarray(x)),
    "from_dlpack": torch.from_dlpack,
    "_base": lambda x: [x._base is None, x[:, 0][:, 1:]._base is x, x.detach()._base is None],
    "out=": lambda x: torch.sin(x.detach() * 2, out=x),
    "out= of another shape": lambda x: torch.sum(x.detach() * 2, 2, out=x),
}
with warnings.catch_warnings(action="ignore"):
    ASARRAY_KEEPS_GRADIENTS = torch.asarray(torch.ones(1, requires_grad=True)).requires_grad
if not ASARRAY_KEEPS_GRADIENTS:
    del CONSTRUCTORS["asarray"]  # in torch 2.11 it turns off its argument's own `requires_grad`, which we do not copy


def calls(name):
    """Each is a description, and a function of the tensor and of the others by name."""

    def filled(value, others):
        return others[value] if isinstance(value, str) else value

    if name in CONSTRUCTORS:
        return [("", lambda x, _: CONSTRUCTORS[name](x))]
    if name in DESCRIPTORS:
        setters = [(value, lambda x, others, v=value: setattr(x, name, filled(v, others))) for value in VALUES]
        return [("", lambda x, _: getattr(x, name)), *setters]
    if not callable(getattr(Tensor, name)):
        return []
    return [(args, lambda x, others, a=args: getattr(x, name)(*[filled(e, others) for e in a])) for args in ARGUMENTS]


def seen(value):
    """All that a program could ask of a result."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if not isinstance(value, Tensor):
        return value if isinstance(value, int | float | complex | torch.dtype | None) else isinstance(value, str)
    values = full_tensor(value).detach()
    if value.layout != torch.strided:
        return values.to_dense()
    steps = [step for size, step in zip(value.shape, value.stride(), strict=True) if size > 1]
    return [values.clone(), list(value.shape), steps, value.requires_grad, value.is_leaf, value.dtype]


def outcome(name, call, kind, sides):
    """What the call returns, and what it has done to the values, the shared memory and the graph of its arguments."""
    generator = torch.Generator().manual_seed(0)
    start, weight = (torch.rand(4, 1, 3, dtype=torch.float64, generator=generator).requires_grad_() for _ in range(2))
    mesh = Mesh(2, [CPU])
    with one_batch(mesh) if sides else nullcontext():
        torch.default_generator.manual_seed(0)
        x = start * 1 if kind == "result" else start.detach().clone()
        others = {OTHER: start.detach().flip(0), SMALLER: start.detach()[1:, 0] * 2, FLAGS: start.detach() > 0.5}
        others[INDEX] = (start.detach() * 3).long()
        x = sharded(x, mesh) if "self" in sides else x
        others = {name: sharded(each, mesh) if "other" in sides else each for name, each in others.items()}
        x = x.requires_grad_() if kind == "leaf" else x
        earlier_view, earlier_use = x.detach()[:, 0], (x + weight).sin().sum()

        result = call(x, others)
        if name.startswith("resize"):  # into memory that nobody has written to
            x.data.fill_(1)
        found = [tree_map(seen, result), result is x, seen(x), seen(earlier_view)]
        for each in (others[OTHER], others[SMALLER]):  # who shares memory with whom now?
            each.data.add_(1)
        earlier_view.data.mul_(1 if name in SAVE_NO_INPUT else 2)
        found += [tree_map(seen, result), seen(x), seen(earlier_view)]
        tracked = [y for y in (x, result) if isinstance(y, Tensor) and y.requires_grad and y.layout == torch.strided]
        (earlier_use + sum(weighted_sum(y) for y in tracked if y.is_floating_point())).backward()
    return [*found, seen(x), start.grad, weight.grad, x.grad if x.is_leaf else None]


def faults_of(name):
    """Returns how many calls were compared, and those that differ."""
    compared, faults = 0, []
    for (description, call), kind in product(calls(name), ("constant", "leaf", "result")):
        try:
            wanted = outcome(name, call, kind, ())
        except Exception:
            continue
        has_other = any(each in str(description) for each in (OTHER, SMALLER, FLAGS, INDEX))
        for sides in [("self",), ("other",), ("self", "other")][: 3 if has_other else 1]:
            compared += 1
            try:
                assert_alike(outcome(name, call, kind, sides), wanted)
            except Exception as error:
                faults.append(f"{name} {description} of a {kind}, sharding {sides}: {error!r:.300}")
    return compared, faults


def assert_alike(found, wanted, where="outcome"):
    if isinstance(wanted, list | tuple):
        assert isinstance(found, list | tuple) and len(found) == len(wanted), where
        for at, pair in enumerate(zip(found, wanted, strict=True)):
            assert_alike(*pair, f"{where}[{at}]")
    elif isinstance(wanted, Tensor | float):
        torch.testing.assert_close(found, wanted, equal_nan=True, msg=lambda text: f"{where}: {text}")
    else:
        assert found == wanted, f"{where}: {found} for {wanted}"


def check(names, least):
    warnings.simplefilter("ignore")
    counts, faults = zip(*map(faults_of, names), strict=True)
    assert not any(faults), "\n".join(each[0] for each in faults if each)
    assert sum(counts) > least


CHANGING = """squeeze_ unsqueeze_ transpose_ t_ resize_ resize_as_ set_ as_strided_ detach_ requires_grad_ data
    requires_grad grad""".split()


def test_what_changes_a_tensors_own_shape_memory_or_graph_does_so_as_in_plain_torch():
    check([*CHANGING, *CONSTRUCTORS], 100)


@pytest.mark.slow
@pytest.mark.parametrize("group", range(2))
def test_every_method_and_setter_does_what_it_does_in_plain_torch(group):
    check(PUBLIC[group::2], 1500)
