"""Finds the likely cause of a mismatch by further trials, each of which takes one suspect away."""

import math
from collections.abc import Callable

import numpy as np

from lockstep.verification.report import first_difference
from lockstep.verification.trials import Trace, Variant

PIN = "Pin the number of shards: data.shards=N, or shards=N in the strategy."


def likely_cause(run: Callable[[Variant], Trace], reference: Trace, traces: dict[Variant, Trace]) -> str:
    changed = {name: kind for trace in traces.values() for name, kind in trace.changed_attributes.items()}
    generators = [name for name, kind in changed.items() if isinstance(kind, tuple) and kind[0] == "generator"]
    if generators or first_difference(reference, run(Variant())):
        named = f" (self.{generators[0]})" if generators else ", since even two runs on one device differ"
        return f"a private random generator{named}. Use torch's global one and pin the shards, or lockstep.randn_like."

    # The same shards give the same result, in turn or side by side, unless one leaves something for the next.
    in_turn = next((variant for variant in traces if variant.shards), None)
    side_by_side = [trace for variant, trace in traces.items() if in_turn and variant.devices == in_turn.shards]
    if in_turn is None or any(first_difference(traces[in_turn], trace, weights=False) for trace in side_by_side):
        named = f"self.{', self.'.join(changed)}" if changed else "perhaps a global, or inside another object"
        return f"state kept in a plain attribute between steps ({named}). Change it in on_train_batch_end instead."

    if reference.layers:
        in_eval = [run(Variant(shards=shards, layers_in_eval=True)) for shards in (None, in_turn.shards)]
        if not first_difference(in_eval[0], in_eval[1], weights=False):
            return f"{' and '.join(reference.layers)} with unpinned shards. {PIN}"
    if run(Variant("dp", 2, layers_in_eval=True)).draws:
        return f"random numbers drawn in the step, with unpinned shards. {PIN} Or use lockstep.randn_like."
    first = first_difference(reference, traces[in_turn])
    if first is None or math.isinf(first.step):
        return (
            "a logged value that is not a mean over samples. Declare it with lockstep.summed or lockstep.mean_over, "
            "or compute it with torchmetrics."
        )
    return _fault_of_the_loss(run)


def _fault_of_the_loss(run: Callable[[Variant], Trace]) -> str:
    """If each sample has a term of its own, the batch's gradient is a weighted sum of its two halves' gradients."""
    whole, *halves = (run(Variant(layers_in_eval=True, part=part)).first_gradient for part in ((0, 1), (0, 2), (1, 2)))
    basis = np.stack(halves, axis=1)
    weights = np.linalg.lstsq(basis, whole, rcond=None)[0]
    if np.linalg.norm(basis @ weights - whole) > 1e-5 * np.linalg.norm(whole):
        return (
            "a loss that couples samples across the batch, as a contrastive one does, or one that mixes sums and "
            f"means. It sees one shard at a time. {PIN}"
        )
    if np.allclose(weights, 1, atol=1e-4):
        return "a loss that is a sum over the batch, undeclared. Write loss = lockstep.summed(loss)."
    return (
        "a loss that is a mean over something other than samples, or is computed in float32. "
        "Write loss = lockstep.mean_over(loss, count)."
    )
