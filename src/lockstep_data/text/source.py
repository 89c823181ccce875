"""The base of a data module that streams a text file: its splits, and which samples of another text are new."""

import hashlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Unpack

import lockstep
from lockstep import UsageError, notice
from lockstep.seen import SPLITS
from lockstep_data.options import DataOptions
from lockstep_data.text.file import TextFile
from lockstep_data.text.overlap import Passages
from lockstep_data.text.slots import SLOTS, Slots
from lockstep_data.text.stream import TextStream

MAX_LENGTH = 65_536
MAX_BUFFER_BYTES = 2**30


class TextSource(lockstep.DataModule):
    """A sample is a tensor of at most `length` byte values. A subclass writes `collate`, which pads them.

    configs/data/text.yaml explains the options.
    """

    knows_its_samples = True

    def __init__(
        self,
        path: str | None = None,
        length: int = 128,
        shuffle_buffer: int = 10_000,
        encoding: str | None = None,
        val_fraction: float = 0.05,
        test_fraction: float = 0.05,
        **kwargs: Unpack[DataOptions],
    ) -> None:
        super().__init__(**kwargs)
        if not 1 <= length <= MAX_LENGTH or not 1 <= shuffle_buffer <= MAX_BUFFER_BYTES // max(length, 64):
            raise UsageError(
                f"data.length={length} with data.shuffle_buffer={shuffle_buffer} is past the limits. Use a length "
                f"from 1 to {MAX_LENGTH:,}, and a buffer of at least 1 sample and at most 1 GiB."
            )
        self.path = None if path is None else Path(str(path)).expanduser()
        self.length = length
        self.shuffle_buffer = shuffle_buffer
        self.encoding = encoding
        self.fractions = (val_fraction, test_fraction)
        # Stored in the checkpoint.
        self.fingerprint = ""  # of the training text's samples and splits
        self.passages: Passages | None = None  # those that the run has used
        self.by_content = True  # whether a sample's content decides its split, and not its place in the file
        self.in_order = False  # a checkpoint without `passages` is of a run that read its file from start to end

    def state_dict(self) -> dict[str, Any]:
        state = {"fingerprint": self.fingerprint, "by_content": self.by_content}
        if self.passages:
            state["seen"] = self.passages.state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.fingerprint = state_dict["fingerprint"]
        self.in_order = "seen" not in state_dict
        self.by_content = state_dict.get("by_content", False)
        self.passages = Passages(state_dict["seen"]) if state_dict.get("seen") else None

    def load(self) -> dict[str, TextStream]:
        if self.path is not None and not self.path.is_file():
            raise UsageError(f"{self.path} is not a file. Set data.path to one text file.")
        file = TextFile(self.path, self.encoding, self.length)
        first_samples = list(islice(file.index(), SLOTS))
        if not b"".join(first_samples).strip():
            raise UsageError(f"{self.path} holds no text. Set data.path to a text file.")
        if len(first_samples) < len(SPLITS):
            if not self.fingerprint:
                raise UsageError(f"{self.path} is too short to split. Use a longer text, or a smaller data.length.")
            return self._other_text(file)

        slots = Slots.by_content(file.index()) if self.by_content else Slots(len(first_samples))
        chosen = self._draw_slots(slots.count)
        if self.in_order:
            digest = hashlib.sha256(b"".join(first_samples)).hexdigest()
        else:
            digest = self._survey(file, slots, chosen)
        if not self.fingerprint:
            self.fingerprint = digest
        if self.fingerprint != digest:
            return self._other_text(file)
        return {
            name: TextStream(file, own, self.batch_size, self.shuffle_buffer, shuffles=name == "train", slots=slots)
            for name, own in chosen.items()
        }

    def _draw_slots(self, count: int) -> dict[str, list[bool]]:
        """Return, for each split that is not empty, whether it has each slot."""
        chosen = {}
        for name, own in zip(SPLITS, self.draw_split(count, *self.fractions), strict=True):
            if len(own):
                chosen[name] = [slot in own for slot in range(count)]
        return chosen

    def _survey(self, file: TextFile, slots: Slots, chosen: dict[str, list[bool]]) -> str:
        """Read the file once, to index it and to remember the passages that a run uses. Return its fingerprint."""
        digest = hashlib.sha256(repr((chosen, self.length)).encode())
        is_test = chosen.get("test", [False] * slots.count)

        def used_samples() -> Iterator[bytes]:
            for number, sample in enumerate(file.index()):
                digest.update(sample)
                if not is_test[slots.of(number, sample)]:
                    yield sample

        passages = Passages.of(used_samples(), self.length)
        if self.passages is None:
            self.passages = passages
        return digest.hexdigest()

    def _other_text(self, file: TextFile) -> dict[str, TextStream]:
        """For a text that is not the training text: all of it is predicted, and what the run has not used is tested."""
        whole = TextStream(file, [True], self.batch_size)
        is_new = [True]
        if self.passages:
            is_new = [not overlaps for overlaps in self.passages.overlaps(file.index())]
        if all(is_new):
            notice("The model was trained on another text, so this one is not split.")
            return {"test": whole}
        if any(is_new) and self.passages and self.passages.is_complete:
            notice(
                f"The text is not as it was in training. Not scored: {is_new.count(False):,} samples that overlap it."
            )
            return {"test": TextStream(file, is_new, self.batch_size), "predict": whole}  # a slot for each sample
        notice(
            "The text overlaps the training text, and no sample is sure to be new. To be scored, it must be other text."
        )
        return {"predict": whole}
