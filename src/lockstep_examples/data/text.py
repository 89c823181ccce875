"""A text file of any size, streamed as sequences of UTF-8 bytes."""

import hashlib
import os
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, get_worker_info

import lockstep
from lockstep import UsageError, notice
from lockstep_examples.data.text_file import BLOCK, TextFile
from lockstep_examples.data.text_overlap import Passages
from lockstep_examples.data.text_slots import SLOTS, Slots

PADDING = -100  # cross_entropy's default ignore_index
MAX_LENGTH = 65_536
MAX_BUFFER_BYTES = 2**30


class Text(lockstep.DataModule):
    """A batch is one tensor of byte values, with a row for each sample. configs/data/text.yaml explains the options."""

    gives = "text"
    knows_its_samples = True
    preparation = "UTF-8 bytes as int64, with \\n for each line end. Shorter rows are filled up with -100 at the end."

    def __init__(
        self,
        path: str | None = None,
        length: int = 128,
        shuffle_buffer: int = 10_000,
        encoding: str | None = None,
        val_fraction: float = 0.05,
        test_fraction: float = 0.05,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not 1 <= length <= MAX_LENGTH or not 1 <= shuffle_buffer <= MAX_BUFFER_BYTES // max(length, 64):
            raise UsageError(
                f"data.length={length} with data.shuffle_buffer={shuffle_buffer} is past the limits. Use a length "
                f"from 1 to {MAX_LENGTH:,}, and a buffer of at least 1 sample and at most 1 GiB."
            )
        self.path = None if path is None else Path(str(path)).expanduser()
        self.length, self.shuffle_buffer, self.encoding = length, shuffle_buffer, encoding
        self.fractions = val_fraction, test_fraction
        # Stored in the checkpoint.
        self.fingerprint = ""  # of the training text's samples and splits
        self.passages: Passages | None = None
        self.by_content = True  # whether a sample's content decides its split, and not its place in the file
        self.in_order = False  # a checkpoint without `passages` is of a run that read its file from start to end

    def state_dict(self) -> dict[str, Any]:
        state = {"fingerprint": self.fingerprint, "by_content": self.by_content}
        return state | ({"seen": self.passages.state} if self.passages else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.fingerprint, self.in_order = state_dict["fingerprint"], "seen" not in state_dict
        self.by_content = state_dict.get("by_content", False)
        self.passages = Passages(state_dict["seen"]) if state_dict.get("seen") else None

    def load(self) -> dict[str, "TextStream"]:
        if self.path is not None and not self.path.is_file():
            raise UsageError(f"{self.path} is not a file. Set data.path to one text file.")
        file = TextFile(self.path, self.encoding, self.length)
        first = list(islice(file.index(), SLOTS))
        if not b"".join(first).strip():
            raise UsageError(f"{self.path} holds no text. Set data.path to a text file.")
        if len(first) < 3:
            if not self.fingerprint:
                raise UsageError(f"{self.path} is too short to split. Use a longer text, or a smaller data.length.")
            return self._other_text(file)
        slots = Slots.by_content(file.index()) if self.by_content else Slots(len(first))
        parts = zip(("train", "val", "test"), self.draw_split(slots.count, *self.fractions), strict=True)
        chosen = {name: [slot in own for slot in range(slots.count)] for name, own in parts if len(own)}
        digest = hashlib.sha256(b"".join(first)).hexdigest() if self.in_order else self._survey(file, slots, chosen)
        self.fingerprint = self.fingerprint or digest
        if self.fingerprint != digest:
            return self._other_text(file)
        return {
            name: TextStream(file, own, self.batch_size, self.shuffle_buffer, name == "train", slots)
            for name, own in chosen.items()
        }

    def _survey(self, file: TextFile, slots: Slots, chosen: dict[str, list[bool]]) -> str:
        """Read the file once, to index it and to know it again. Returns its fingerprint."""
        digest, is_test = (
            hashlib.sha256(repr((chosen, self.length)).encode()),
            chosen.get("test", [False] * slots.count),
        )

        def used() -> Iterator[bytes]:
            for number, sample in enumerate(file.index()):
                digest.update(sample)
                if not is_test[slots.of(number, sample)]:
                    yield sample

        passages = Passages.of(used(), self.length)
        self.passages = self.passages or passages
        return digest.hexdigest()

    def _other_text(self, file: TextFile) -> dict[str, "TextStream"]:
        """All of it is predicted, and what the run has not used is tested."""
        whole = TextStream(file, [True], self.batch_size)
        is_new = [not known for known in self.passages.overlaps(file.index())] if self.passages else [True]
        if all(is_new):
            notice("The model was trained on another text, so this one is not split.")
            return {"test": whole}
        if any(is_new) and self.passages and self.passages.is_complete:
            notice(
                f"The text is not as it was in training. Not scored: {is_new.count(False):,} samples that overlap it."
            )
            return {"test": TextStream(file, is_new, self.batch_size), "predict": whole}
        notice(
            "The text overlaps the training text, and no sample is sure to be new. To be scored, it must be other text."
        )
        return {"predict": whole}

    def collate(self, samples: list[Tensor]) -> Tensor:
        return pad_sequence(samples, batch_first=True, padding_value=PADDING)


class TextStream(IterableDataset):
    """The samples in the `chosen` slots. If it `shuffles`, their order depends on the seed and the epoch alone."""

    def __init__(
        self,
        file: TextFile,
        chosen: list[bool],
        batch_size: int,
        buffer: int | None = None,
        shuffles: bool = False,
        slots: Slots | None = None,
    ) -> None:
        self.slots = slots or Slots(len(chosen))
        self.file, self.chosen, self.batch_size, self.buffer, self.shuffles = file, chosen, batch_size, buffer, shuffles
        self.seed, self.epoch = os.environ.get("PL_GLOBAL_SEED", "0"), 0  # as seed_everything left it

    def read(self) -> Iterator[bytes]:
        """The whole text, in order."""
        return (sample for _, sample in self.file.read(range(len(self.file.blocks))))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Tensor]:
        seed = f"{self.seed} {self.epoch}" if self.shuffles else "held out"
        numbered = self.file.read(self._blocks(seed))
        own = (sample for number, sample in numbered if self.chosen[self.slots.of(number, sample)])
        worker = get_worker_info()
        for number, sample in enumerate(_shuffled(own, self.buffer or 1, seed) if self.shuffles else own):
            # A loader asks its workers for a batch in turn, so the batches are the same with any number of them.
            if worker is None or number // self.batch_size % worker.num_workers == worker.id:
                yield torch.frombuffer(bytearray(sample), dtype=torch.uint8).long()

    def _blocks(self, seed: str) -> Iterator[int]:
        """A buffer's worth at a time, from all over the file, so that a short run sees all parts of it.

        Each such round is read in the file's order, since a packed file can go back only by starting again.
        """
        order = list(range(len(self.file.blocks)))
        random.Random(seed).shuffle(order)
        size = max(1, self.buffer // BLOCK) if self.buffer else len(order)
        for start in range(0, len(order), size):
            yield from sorted(order[start : start + size])


def _shuffled(items: Iterable[bytes], size: int, seed: str) -> Iterator[bytes]:
    """Each item takes the place of one drawn from a buffer. A buffer of one keeps the order."""
    draw, items = random.Random(seed), iter(items)
    buffer = list(islice(items, size))
    for item in items:
        at = draw.randrange(size)
        yield buffer[at]
        buffer[at] = item
    draw.shuffle(buffer)
    yield from buffer
