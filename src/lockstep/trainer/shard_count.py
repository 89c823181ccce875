"""Into how many shards a batch is cut: the meaning of `data.shards`, and of a strategy's `shards`."""

from numbers import Integral
from typing import Literal

from lockstep.messages import UsageError

__all__ = ["Shards", "for_evaluation", "for_resumed_run", "pinned"]

Shards = int | Literal["auto"] | None


def resolve(shards: Shards, devices: int, *, deterministic: bool) -> int:
    """Return the number of shards of a run that has `devices` devices on all its ranks together.

    None      One shard for each device.
    "auto"    The same, and activations that do not fit a GPU go to host memory. See `offloads`.
    a number  Pins the count, so that fewer devices each run several shards. Every device needs a shard, so more devices
              raise the count. A deterministic run refuses that, since its bits depend on the count.
    """
    count = pinned(shards)
    if count is None:
        return devices
    if count < devices and deterministic:
        raise UsageError(
            f"{devices} devices need {devices} shards, but the number is pinned at {count}, and the run is "
            "deterministic. Use fewer devices, or pin more shards in a new run."
        )
    return max(count, devices)


def is_valid(shards: object) -> bool:
    if isinstance(shards, Integral):
        return int(shards) > 0
    return shards in (None, "auto")


def requested(shards: Shards, datamodule: object) -> Shards:
    """Return the setting that counts: `shards` if it is given, and otherwise the data module's, if there is one."""
    if shards:
        return shards
    return getattr(datamodule, "shards", None)


def pinned(shards: Shards) -> int | None:
    """Return the number that the setting pins, or None if the count follows the devices."""
    if shards and isinstance(shards, Integral):
        return int(shards)
    return None


def offloads(shards: Shards) -> bool:
    """Whether activations that do not fit a GPU go to host memory."""
    return shards == "auto"


def for_resumed_run(shards: Shards, devices: int, *, earlier: int, deterministic: bool, sync_batchnorm: bool) -> Shards:
    """Return the setting with which a run goes on that has had `earlier` shards so far.

    The run keeps that count where its results depend on it: if it is deterministic, or BatchNorm sees one shard at a
    time. A setting that follows the devices becomes a pinned number only if their number has changed.
    """
    if sync_batchnorm and not deterministic:
        return shards
    if pinned(shards) is None and earlier == devices:
        return shards
    return earlier


def for_evaluation(shards: Shards, devices: int) -> Shards:
    """Return the setting for an evaluation. Its results do not depend on the cut, so it may use more devices."""
    if offloads(shards):
        return shards
    return resolve(shards, devices, deterministic=False)
