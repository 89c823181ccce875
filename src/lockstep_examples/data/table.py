"""A table with one column to predict: a number or a class.

`FeatureTable` reads the file, chooses the columns, splits the rows and encodes them.
This file says what the model gets.
"""

import numpy as np
import torch
from torch import Tensor

import lockstep
from lockstep_data.tables import FeatureTable


class Table(FeatureTable):
    """A sample is (numbers, category codes, target). configs/data/table.yaml explains the options."""

    preparation = (
        "In the order of fitted.columns. `numbers` holds (x - mean) / std for each number column, with 0 for a gap, or "
        "one 0 if there is no such column. `categories` holds a code for each category column: the `values` of all "
        "those columns are counted through from 1, and an unseen one is 0. Values are casefolded, with single spaces "
        "and without leading zeros, and a gap is the empty text."
    )

    @property
    def gives(self) -> str:
        return f"rows of a table with a {'class' if self.classifies else 'number'} to predict"

    def dataset(self, numbers: np.ndarray, categories: np.ndarray, target: np.ndarray) -> lockstep.TensorRows:
        """Return the samples of one split."""
        return lockstep.TensorRows(torch.from_numpy(numbers), torch.from_numpy(categories), torch.from_numpy(target))

    def model_args(self) -> dict[str, object]:
        inputs = {"numbers": self.number_width, "categories": self.category_count}
        if self.classifies:
            return {**inputs, "classes": self.target_column["names"]}
        return {**inputs, "target_mean": self.target_column["mean"], "target_std": self.target_column["std"]}

    def made_up_batch(self) -> list[Tensor]:
        """Return inputs like the table's, so that `lockstep export` does not need the file."""
        rows = 7
        generator = torch.Generator().manual_seed(0)
        shape = (rows, self.category_width)
        categories = torch.randint(self.category_count + 1, shape, generator=generator, dtype=torch.int32)
        numbers = torch.randn(rows, self.number_width, generator=generator)
        return [numbers, categories]
