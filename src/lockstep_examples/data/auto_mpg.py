"""Auto MPG (Quinlan, 1993), from the copy that mlxtend ships."""

from importlib.resources import files

import pandas as pd
from torch.utils.data import Dataset

from lockstep_examples.data.table import Table

HEADER = "cylinders,displacement,horsepower,weight,acceleration,model year,origin,car name,mpg"


class AutoMPG(Table):
    """A table whose `path` may be None, for the bundled cars."""

    def read(self) -> pd.DataFrame:
        if self.path is not None:
            return super().read()
        return pd.read_csv(str(files("mlxtend") / "data/data/autompg.csv.gz"), names=HEADER.split(","), dtype="str")

    def load(self) -> dict[str, Dataset]:
        splits = super().load()
        if self.path is None:
            del splits["predict"]  # with no file of the user's to line up with, predict the test rows
        return splits
