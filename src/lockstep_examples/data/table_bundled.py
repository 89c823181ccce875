"""The small tables that come with Lockstep, and so need no download."""

from pathlib import Path

from torch.utils.data import Dataset

import lockstep
from lockstep_examples.data.table import Table
from lockstep_examples.data.table_file import read_table
from lockstep_examples.data.table_layout import Wanted
from lockstep_examples.data.table_sheet import Sheet


class BundledTable(Table):
    """A table whose `path` may be None, for the bundled `file`."""

    file: str

    def read(self, features: list[str], is_trained: bool, text: str | None = None) -> Sheet:
        if self.path is not None:
            return super().read(features, is_trained, text)
        return read_table(Path(lockstep.__file__).with_name("sample_data") / self.file, Wanted([self.target]))

    def load(self) -> dict[str, Dataset]:
        splits = super().load()
        if self.path is None:
            del splits["predict"]  # with no file of the user's to line up with, predict the test rows
        return splits
