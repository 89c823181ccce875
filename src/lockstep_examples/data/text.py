"""A text file of any size, streamed as sequences of UTF-8 bytes.

`TextSource` cuts the file into samples, splits them and shuffles them. This file makes a batch of them.
"""

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lockstep_data.text import TextSource

PADDING = -100  # cross_entropy's default ignore_index


class Text(TextSource):
    """A batch is one tensor of byte values, with a row for each sample. configs/data/text.yaml explains the options."""

    gives = "text"
    preparation = "UTF-8 bytes as int64, with \\n for each line end. Shorter rows are filled up with -100 at the end."

    def collate(self, samples: list[Tensor]) -> Tensor:
        return pad_sequence(samples, batch_first=True, padding_value=PADDING)
