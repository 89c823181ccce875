"""The options that every data module takes."""

from typing import Literal, TypedDict


class DataOptions(TypedDict, total=False):
    """The arguments of `lockstep.DataModule`, as the type of a subclass's `**kwargs`."""

    batch_size: int
    shards: int | Literal["auto"] | None
    num_workers: int
    split_seed: int
    drop_last: bool
    folds: int | None
    fold: int | None
