"""A text file as numbered samples of UTF-8 bytes, which can be read from anywhere in it."""

import codecs
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from xopen import xopen

from lockstep import UsageError
from lockstep_data.encoding import announced_encoding, refuse_archive

BLOCK = 100  # samples that are read at a stretch
START_BYTES = 2**20  # the encoding is detected from so many


class Block(NamedTuple):
    """Where a stretch of samples begins."""

    first: int  # the number of its first sample
    position: int  # in the file
    pending: bytes  # what was read before `position`, and is in no earlier sample


class TextFile:
    """Cuts a file into samples. Without a `path`, the text is the help that Python ships.

    A sample is as many whole lines as fit into `length` bytes. A longer line is cut. Each byte is in one sample.
    """

    def __init__(self, path: Path | None, encoding: str | None, length: int) -> None:
        self.path = path
        self.length = length
        self.encoding = encoding or _detect_encoding(path)
        self.blocks = [Block(0, 0, b"")]  # the whole file, until `index` has read it

    def index(self) -> Iterator[bytes]:
        """Yield all samples in order. Once the last is read, `blocks` divides the file."""
        blocks = self.blocks[:1]
        with self._opened() as file:
            yield from self._samples(file, b"", blocks)
        self.blocks = blocks

    def read(self, blocks: Iterable[int]) -> Iterator[tuple[int, bytes]]:
        """Yield the samples of these blocks, each after its number."""
        with self._opened() as file:
            for at in blocks:
                block = self.blocks[at]
                count = None  # the last block reaches to the end
                if at + 1 < len(self.blocks):
                    count = self.blocks[at + 1].first - block.first
                file.seek(block.position)
                yield from enumerate(islice(self._samples(file, block.pending), count), block.first)

    def _samples(self, file: IO[str], sample: bytes, blocks: list[Block] | None = None) -> Iterator[bytes]:
        """Yield the samples from the file's position on, of which `sample` is the start. Append to `blocks`."""
        length = self.length
        count = 0
        while line := file.readline(length).encode(errors="surrogateescape"):
            if sample.endswith(b"\n") and len(sample) + len(line) > length:
                yield sample
                sample = b""
                count += 1
            sample += line
            while len(sample) > length:
                yield sample[:length]
                sample = sample[length:]
                count += 1
            if blocks and count >= blocks[-1].first + BLOCK:
                blocks.append(Block(count, file.tell(), sample))
        if sample:
            yield sample

    @contextmanager
    def _opened(self) -> Iterator[IO[str]]:
        if self.path is None:
            yield io.StringIO(_help_text())
            return
        # Bytes that the encoding lacks reach the model as they are, so that one of them cannot end a long run.
        with (
            _errors_named(self.path),
            xopen(self.path, "rt", threads=0, encoding=self.encoding, errors="surrogateescape") as file,
        ):
            yield file


def _help_text() -> str:
    from pydoc_data.topics import topics

    paragraphs = []
    for name in sorted(topics):
        paragraphs += topics[name].strip().split("\n\n")
    # Each paragraph once: the topics quote each other at length, which would put test text among the training text.
    return "\n\n".join(dict.fromkeys(paragraphs))


def _detect_encoding(path: Path | None) -> str:
    if path is None:
        return "utf-8"
    refuse_archive(path)
    with _errors_named(path), xopen(path, "rb", threads=0) as file:
        start = file.read(START_BYTES)
    encoding = announced_encoding(start, path)
    try:
        codecs.getincrementaldecoder(encoding)().decode(start)  # which allows for a letter that is cut at the end
    except UnicodeError:
        raise UsageError(
            f"{path} is neither Unicode nor Windows-1252 text. Set data.encoding, or save it as UTF-8."
        ) from None
    return encoding


@contextmanager
def _errors_named(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each of xopen's back ends has errors of its own
        raise UsageError(
            f"Cannot read {path} as text: {error}. Check that it is whole, and check data.encoding."
        ) from error
