"""The small tables that mlxtend ships, which need no download."""

from importlib.resources import files

import pandas as pd
from torch.utils.data import Dataset

from lockstep_examples.data.table import Table


class BundledTable(Table):
    """A table whose `path` may be None, for the bundled `file` with the columns `names`."""

    file: str
    names: str

    def read(self) -> pd.DataFrame:
        if self.path is not None:
            return super().read()
        return pd.read_csv(str(files("mlxtend") / "data/data" / self.file), names=self.names.split(","), dtype="str")

    def load(self) -> dict[str, Dataset]:
        splits = super().load()
        if self.path is None:
            del splits["predict"]  # with no file of the user's to line up with, predict the test rows
        return splits
