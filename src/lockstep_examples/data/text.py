"""A text file of any size, streamed as sequences of UTF-8 bytes."""

import hashlib
import io
import os
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, get_worker_info
from xopen import xopen

import lockstep
from lockstep import UsageError, notice
from lockstep_examples.data.text_encoding import find_encoding

PADDING = -100  # cross_entropy's default ignore_index
SLOTS = 100  # of each so many samples in a row, the same ones are held out
MAX_LENGTH = 65_536
MAX_BUFFER_BYTES = 2**30
START_BYTES = 2**20  # these tell the encoding


class Text(lockstep.DataModule):
    """A batch is one tensor of byte values, with a row for each sample. configs/data/text.yaml explains the options."""

    gives = "text"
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
        self.fingerprint = ""  # of the training text's first samples

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.fingerprint = state_dict["fingerprint"]

    def load(self) -> dict[str, "TextStream"]:
        if self.path is not None and not self.path.is_file():
            raise UsageError(f"{self.path} is not a file. Set data.path to one text file.")
        read = partial(samples, self.path, self.encoding or _encoding(self.path), self.length)
        first = list(islice(read(), SLOTS))
        if not b"".join(first).strip():
            raise UsageError(f"{self.path} holds no text. Set data.path to a text file.")
        digest = hashlib.sha256(b"".join(first)).hexdigest()
        self.fingerprint = self.fingerprint or digest
        if self.fingerprint != digest:
            notice("The model was trained on another text, so this one is not split.")
            return {"test": TextStream(read, [True], self.batch_size)}
        if len(first) < 3:
            raise UsageError(f"{self.path} is too short to split. Use a longer text, or a smaller data.length.")
        streams = {}
        for name, slots in zip(("train", "val", "test"), self.split(len(first), *self.fractions), strict=True):
            if len(slots):
                chosen = [slot in slots for slot in range(len(first))]
                streams[name] = TextStream(read, chosen, self.batch_size, self.shuffle_buffer if name == "train" else 1)
        return streams

    def collate(self, samples: list[Tensor]) -> Tensor:
        return pad_sequence(samples, batch_first=True, padding_value=PADDING)


class TextStream(IterableDataset):
    """The samples in the `chosen` slots, in an order that depends on the run's seed and the epoch alone."""

    def __init__(
        self, read: Callable[[], Iterator[bytes]], chosen: list[bool], batch_size: int, shuffle_buffer: int = 1
    ) -> None:
        self.read, self.chosen, self.batch_size, self.shuffle_buffer = read, chosen, batch_size, shuffle_buffer
        self.seed, self.epoch = os.environ.get("PL_GLOBAL_SEED", "0"), 0  # as seed_everything left it

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Tensor]:
        own = (sample for number, sample in enumerate(self.read()) if self.chosen[number % len(self.chosen)])
        worker = get_worker_info()
        for number, sample in enumerate(_shuffled(own, self.shuffle_buffer, f"{self.seed} {self.epoch}")):
            # A loader asks its workers for a batch in turn, so the batches are the same with any number of them.
            if worker is None or number // self.batch_size % worker.num_workers == worker.id:
                yield torch.frombuffer(bytearray(sample), dtype=torch.uint8).long()


def samples(path: Path | None, encoding: str, length: int) -> Iterator[bytes]:
    """As many whole lines as fit into `length` bytes. A longer line is cut. Each byte of the text is in one sample."""
    sample = b""
    try:
        with _open(path, encoding) as file:
            while line := file.readline(length).encode(errors="surrogateescape"):
                if sample.endswith(b"\n") and len(sample) + len(line) > length:
                    yield sample
                    sample = b""
                sample += line
                while len(sample) > length:
                    yield sample[:length]
                    sample = sample[length:]
    except Exception as error:  # each of xopen's back ends has errors of its own
        raise _unreadable(path, error) from error
    if sample:
        yield sample


def _open(path: Path | None, encoding: str) -> IO[str]:
    if path is not None:
        # Bytes that the encoding lacks reach the model as they are, so that one of them cannot end a long run.
        return xopen(path, "rt", threads=0, encoding=encoding, errors="surrogateescape")
    from pydoc_data.topics import topics

    # The topics quote each other at length, which would put test text among the training text.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].strip().split("\n\n"))
    return io.StringIO("\n\n".join(paragraphs))


def _encoding(path: Path | None) -> str:
    if path is None:
        return "utf_8"
    try:
        with xopen(path, "rb", threads=0) as file:
            start = file.read(START_BYTES)
    except Exception as error:
        raise _unreadable(path, error) from error
    # A cut inside a letter would be no valid text. One after an ASCII byte, at a multiple of four, is safe.
    ends = (end for end in range(START_BYTES, 0, -4) if start[end - 1] < 128)
    return find_encoding(start[: next(ends, 0)] if len(start) == START_BYTES else start, path)


def _unreadable(path: Path | None, error: Exception) -> UsageError:
    return UsageError(f"Cannot read {path} as text: {error}. Check that it is whole, and check data.encoding.")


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
