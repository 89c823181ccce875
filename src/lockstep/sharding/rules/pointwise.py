"""Functions of each element alone, as `tanh` and `+`.

Each shard computes its own rows, and nothing is communicated. Most need no entry here, since torch tags them as
pointwise. Add any other to `_UNTAGGED`, which also covers its form in place.
"""

import torch
from torch._ops import OpOverload

from lockstep.sharding import strides
from lockstep.sharding.plans import Placement, Plan, TensorSpec
from lockstep.sharding.rules.table import TensorFunction, broadcasting, existing, rule

_UNTAGGED = """fill fill_ zero_ floor_divide hardswish log_sigmoid absolute negative multiply divide subtract
    greater less greater_equal less_equal not_equal arccos arcsin arctan arctan2 arccosh arcsinh arctanh fix isclose
    isreal heaviside masked_fill special_expit special_logit special_erf special_erfc special_erfinv special_ndtr
    special_log1p special_expm1 special_gammaln special_digamma special_xlogy gelu elu leaky_relu hardtanh complex
    polar"""

# These have the tag, but some of their calls give one answer for the whole tensor, draw random numbers, or return the
# input itself. `where` and `clone` have rules of their own.
_TAGGED_EXCEPTIONS = ("equal", "rrelu", "where", "conj_physical", "positive", "clone")

_ARITHMETIC = (
    "add sub mul truediv floordiv div mod pow and or xor lshift rshift"  # as `__add__`, `__radd__`, `__iadd__`
)


@rule(_UNTAGGED)
@rule("__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __invert__ __neg__ __abs__")
def pointwise(func: TensorFunction, /, *args: object, **kwargs: object) -> Plan:
    values = (*args, *kwargs.values())
    plan = broadcasting(func, *values)
    if plan is None or not isinstance(plan.output, Placement) or plan.output.partition.min_extent > 1:
        return plan

    # A shard of one row or none does not show the result's strides. Finding them out is slow (see strides.py), so the
    # common case is settled here: contiguous inputs give a contiguous result.
    tensors = [each for each in values if isinstance(each, TensorSpec)]
    if not all(each.strides == strides.dense(each.shape, range(each.ndim)) for each in tensors):
        return plan
    result_ndim = max(each.ndim for each in tensors)
    return plan._replace(output=plan.output._replace(order=range(result_ndim)))


@rule("where")
def where(func: TensorFunction, first: TensorSpec, second: object, other: object) -> Plan:
    """Only with three arguments. `where(mask)` is `nonzero`."""
    return pointwise(func, first, second, other)


def _tagged_operators() -> list[OpOverload]:
    """The ATen operators that torch tags as pointwise, without those that draw random numbers."""
    operators = []
    for full_name in torch._C._dispatch_get_all_op_names():
        if not full_name.startswith("aten::"):
            continue
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if torch.Tag.pointwise in operator.tags and not is_random and name not in _TAGGED_EXCEPTIONS:
            operators.append(operator)
    return operators


def _register_all() -> None:
    """Register the tagged operators, and all spellings of the functions that belong to them and to `_UNTAGGED`."""
    operators = _tagged_operators()
    stems = {each._opname.rstrip("_") for each in operators if not each._opname.startswith("__")}
    names = []
    for stem in (*stems, *_UNTAGGED.split()):
        names += [stem, f"{stem}_"]
    for stem in _ARITHMETIC.split():
        names += [f"__{stem}__", f"__r{stem}__", f"__i{stem}__"]
    out_of_place = [each for each in operators if not each._schema.is_mutable]
    # Not every operator is a function too, or has a form in place.
    rule(existing(names), *out_of_place)(pointwise)


_register_all()
