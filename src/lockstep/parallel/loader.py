from torch import Tensor
from torch.utils.data import TensorDataset


class TensorRows(TensorDataset):
    """Tensors held in memory, one row per sample. A shard is one indexing operation, not a loop over samples."""

    def take(self, indices: Tensor) -> list[Tensor]:
        return [tensor.index_select(0, indices) for tensor in self.tensors]
