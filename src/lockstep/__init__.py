"""The strategy and the number of devices change how fast a run goes, never what it computes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lockstep.messages import UsageError, notice

if TYPE_CHECKING:
    from lockstep.batches.loaders.tensor_rows import TensorRows
    from lockstep.batches.noise import randn_like
    from lockstep.callbacks.rows import Rows
    from lockstep.datamodule import DataModule
    from lockstep.module import Module
    from lockstep.run.loading import load
    from lockstep.sharding.local_map.declarations import gather_rows, mean_over, summed
    from lockstep.sharding.local_map.per_shard import per_shard
    from lockstep.trainer.fsdp.strategy import FSDPStrategy
    from lockstep.trainer.strategies import DDPStrategy, DPStrategy
    from lockstep.verification.compare import verify

# Imported on first use, so that `--help` and a mistyped option need not wait for torch.
_HOMES = {
    "DataModule": "datamodule",
    "Module": "module",
    "TensorRows": "batches.loaders.tensor_rows",
    "Rows": "callbacks.rows",
    "gather_rows": "sharding.local_map.declarations",
    "mean_over": "sharding.local_map.declarations",
    "per_shard": "sharding.local_map.per_shard",
    "randn_like": "batches.noise",
    "summed": "sharding.local_map.declarations",
    "DDPStrategy": "trainer.strategies",
    "FSDPStrategy": "trainer.fsdp.strategy",
    "DPStrategy": "trainer.strategies",
    "load": "run.loading",
    "verify": "verification.compare",
}

__all__ = [
    "DDPStrategy",
    "DPStrategy",
    "DataModule",
    "FSDPStrategy",
    "Module",
    "Rows",
    "TensorRows",
    "UsageError",
    "gather_rows",
    "load",
    "mean_over",
    "notice",
    "per_shard",
    "randn_like",
    "summed",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "loggers"):
        return import_module(f"lockstep.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"lockstep.{_HOMES[name]}"), name)
    return globals()[name]
