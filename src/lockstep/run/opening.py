"""The first thing that a run's workers do: agree on their config, and claim a folder."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from omegaconf import DictConfig

from lockstep import UsageError, ranks
from lockstep.config import settings
from lockstep.launch import WorkerSpec
from lockstep.run_folder import folder, paths
from lockstep.run_folder.plain import Config, flatten
from lockstep.run_folder.secrets import redacted

_MAY_DIFFER_BY_NODE = ("trainer.gpus", "trainer.devices", "data.num_workers", "data.root", "data.path")


@contextmanager
def run_folder(composed: DictConfig, resolved: Config, spec: WorkerSpec) -> Iterator[str]:
    """Yield the run's folder, on which rank 0 holds a lock meanwhile. All ranks call this together."""
    _check_nodes_agree(resolved, spec)
    with ExitStack() as stack:
        claimed = None
        if spec.rank == 0:
            claim = folder.claim(
                resolved["output_dir"],
                resolved["name"],
                resume=resolved.get("resume", False),
                can_resume="resume" in resolved,
            )
            claimed = str(stack.enter_context(claim))
        path: str = ranks.broadcast("the run folder", claimed)
        settings.publish_hydra(composed, os.path.abspath(path))
        paths.check_writes_at_home(settings.in_folder(resolved, path))
        yield path


def _check_nodes_agree(resolved: Config, spec: WorkerSpec) -> None:
    own = {key: value for key, value in flatten(redacted(resolved)).items() if key not in _MAY_DIFFER_BY_NODE}
    own["devices per node"] = len(spec.devices)
    first, *others = ranks.all_gather_object("the check of configs", own)
    for rank, other in enumerate(others, start=1):
        differences = settings.differences(first, other)
        if differences:
            raise UsageError(
                f"Ranks 0 and {rank} have different configs: {differences}. Give all nodes the same command."
            )
