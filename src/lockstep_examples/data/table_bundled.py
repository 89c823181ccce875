"""The small tables that come with Lockstep, and so need no download."""

from torch.utils.data import Dataset

from lockstep_data import SAMPLE_DATA
from lockstep_data.tables import Sheet, Wanted, read_table
from lockstep_examples.data.table import Table


class BundledTable(Table):
    """A table whose `path` may be None, for the bundled `file`."""

    file: str

    def read(self, features: list[str], is_trained: bool, text: str | None = None) -> Sheet:
        if self.path is not None:
            return super().read(features, is_trained, text)
        return read_table(SAMPLE_DATA / self.file, Wanted([self.target]))

    def load(self) -> dict[str, Dataset]:
        splits = super().load()
        if self.path is None:
            del splits["predict"]  # with no file of the user's to line up with, the test rows are predicted
        return splits
