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
    elif path[0] == "gradient":
        remedy = "Get it from self.manual_backward, and change it through self.parameters()."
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


def unpinned_layers(kinds: list[str]) -> Finding:
    remedy = f"{PIN} For BatchNorm, trainer.sync_batchnorm=true does too." if "BatchNorm" in kinds else PIN
    return Finding(f"With {' and '.join(kinds)}", "the result depends on the number of devices", remedy)


def random_draws(hook: str) -> Finding:
    problem = "draws random numbers, which depend on the number of devices"
    return Finding(f"A shard's {hook}", problem, f"{PIN} Noise from lockstep.randn_like needs no pinning.")


def gradient_hook(name: str) -> Finding:
    problem = f"gets each shard's part of the gradient, not the batch's (the first is on self.{name})"
    return Finding("A gradient hook", problem, "Unless it is linear, use parameter.grad in on_after_backward instead.")


def own_collective(hook: str) -> Finding:
    problem = "may count samples twice, and keeps a rehearsal from checking the step's values"
    return Finding(
        f"A torch.distributed call in {hook}", problem, "Use lockstep.batch_sum or lockstep.gather_rows.", False
    )


def logged_by_some_ranks(name: str) -> Finding:
    problem = "is logged on some ranks only, so it leaves out the others' rows"
    return Finding(f"The logged value {name}", problem, "Log it on every rank.", False)


def written_file(hook: str, name: str) -> Finding:
    problem = f"({name}) is written by each shard, and in rehearsals too"
    remedy = "Return the rows and write them in a hook or a BasePredictionWriter, or set rehearse=false."
    return Finding(f"A file that {hook} opens", problem, remedy, False)


def changed_settings(hook: str) -> Finding:
    remedy = "Change them in on_train_batch_start, or use a scheduler."
    return Finding("The optimizer's settings", f"are changed by {hook}, and so once by each shard", remedy, False)


def failed_rehearsal(hook: str, error: Exception) -> Finding:
    problem = f"failed on a few rows ({error}), so nothing has checked how the shards' results combine"
    remedy = "Make the step work on any number of rows, or set rehearse=false and check it with lockstep.verify."
    return Finding(f"The rehearsal of {hook}", problem, remedy)


def unchecked_term(hook: str) -> Finding:
    problem = "has a cross-entropy with class weights or ignored labels among its terms, and was not rehearsed"
    return Finding(f"The loss of {hook}", problem, "Write lockstep.mean_over(term, count).")


def late_plan(hook: str) -> Finding:
    problem = "was trained on for one batch before a rehearsal found how to weigh it"
    return Finding(f"A new loss in {hook}", problem, "Declare it with lockstep.summed or lockstep.mean_over.")


def subject(path: Path, module: nn.Module, hook: str) -> str:
    kind, inner = path[0], ""
    if kind == "loss":
        return f"The loss of {hook}" + (f" (backward pass {path[1] + 1})" if path[1] else "")
    if kind == "gradient":
        return f"The gradient that {hook} leaves for the optimizer"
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
