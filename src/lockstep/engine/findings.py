"""What is said when a value depends on how a batch is cut."""

from typing import Any, NamedTuple

from torch import nn

from lockstep.merging import attributes, state
from lockstep.merging.joiner import Misfit, Path
from lockstep.messages import UsageError, notice

_MASKED = "For a mean over a mask or tokens, write lockstep.mean_over(value, count)."
_WHOLE = "If it needs other samples, or is a root or ratio, use lockstep.gather_rows(x) or lockstep.batch_sum(x)."
PIN = "Pin data.shards=N, or shards=N in the strategy."


class Finding(NamedTuple):
    """One value that may not be what one device would give."""

    subject: str  # each is named once
    problem: str
    remedy: str
    pinning_helps: bool = True  # with pinned shards all layouts agree, if not with an uncut batch


class Findings:
    """Tells each finding once. `warnings` keeps those that were warned of, for the run's summary."""

    def __init__(self, warnings: list[str], strict: bool = False, pinned: bool = False) -> None:
        self.warnings, self.strict, self.pinned = warnings, strict, pinned

    def tell(self, finding: Finding) -> None:
        text = f"{finding.subject} {finding.problem}"
        if any(told.startswith(f"{finding.subject} ") for told in self.warnings):
            return
        if self.pinned and finding.pinning_helps:
            notice(
                f"{finding.subject} depends on the number of shards, which is pinned, so all layouts agree.", once=True
            )
        elif self.strict:
            raise UsageError(f"{text}. {finding.remedy} (This is an error because of strict=true.)")
        else:
            self.warnings.append(f"{text}. {finding.remedy}")
            notice(f"Warning: {self.warnings[-1]}")


def of_misfit(misfit: Misfit, module: nn.Module, hook: str) -> Finding:
    path = misfit.path
    problem = "depends on how the batch is cut"
    if misfit.whole is not None or misfit.joined is not None:
        whole, joined = _figures(misfit.whole, misfit.joined)
        problem += f": on a few rows it is {whole} whole and {joined} cut"
    remedy = f"{_MASKED} {_WHOLE}"
    if misfit.whole is None and misfit.joined is None:
        problem += (
            ": the shards' values differ in shape or kind, so tensors are padded with zeros and others are listed"
        )
        remedy = "Return tensors of one width, in a dict, tuple or dataclass."
    elif path[0] == "log":
        remedy += " For an epoch's score, use a torchmetrics object."
    elif path[0] == "state":
        remedy = "Update it from lockstep.gather_rows(x) or lockstep.batch_sum(x), or keep it in a torchmetrics object."
        remedy += " Meanwhile the first shard's is kept." if state.is_registered(module, path[2]) else ""
    return Finding(subject(path, module, hook), problem, remedy)


def without_evidence(path: Path, module: nn.Module, hook: str) -> Finding:
    problem = "is joined by the default rule, since no rehearsal showed how the shards' values combine"
    remedy = "Compute it from lockstep.batch_sum(x) or lockstep.gather_rows(x), or keep it in a torchmetrics object."
    return Finding(subject(path, module, hook), problem, remedy)


def unseen_change(name: str, hook: str) -> Finding:
    problem = f"was changed by {hook} where no rehearsal saw it, so by each shard for itself"
    remedy = "Keep it in an attribute of the LightningModule itself or in a torchmetrics object."
    return Finding(name, problem, remedy, pinning_helps=False)


def subject(path: Path, module: nn.Module, hook: str) -> str:
    kind, inner = path[0], ""
    if kind == "loss":
        return f"The loss of {hook}" + (f" (backward pass {path[1] + 1})" if path[1] else "")
    if kind == "log":
        return f"The logged value {path[1].name}"
    if kind == "metric":
        return f"The metric {path[1] if path[1].startswith('self') else f'self.{path[1]}'}"
    if kind == "state":
        return attributes.spelled(module, path[2])
    inner = "".join(f"[{'...' if key is ... else repr(key)}]" for key in path[1:] if key is not len)
    return f"The output{inner} of {hook}"


def _figures(whole: Any, joined: Any) -> tuple[str, str]:
    """Of tensors, their shapes if those differ, and else the element that differs most."""
    if getattr(whole, "ndim", 0) or getattr(joined, "ndim", 0):
        shapes = [tuple(getattr(each, "shape", ())) for each in (whole, joined)]
        if shapes[0] != shapes[1] or not hasattr(whole, "double"):
            return f"of the shape {shapes[0]}", f"of the shape {shapes[1]}"
        whole, joined = whole.flatten().cpu(), joined.flatten().cpu()
        at = (whole.double() - joined.double()).abs().argmax()
        whole, joined = whole[at], joined[at]
    shown = [f"{float(each):.7g}" if hasattr(each, "__float__") else str(each) for each in (whole, joined)]
    return tuple(text if len(text) < 80 else f"{text[:77]}..." for text in shown)  # type: ignore[return-value]
