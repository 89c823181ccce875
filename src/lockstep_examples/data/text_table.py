"""A table with a column of texts and a column of their classes."""

import hashlib
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch
from torch import Tensor

from lockstep import UsageError, extras, notice
from lockstep.seen import fingerprints
from lockstep.splits import copy_groups
from lockstep_data.tables import (
    Cells,
    TableOptions,
    TableSource,
    class_numbers,
    docstring_table,
    fit_classes,
    plain_name,
)

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Sample = tuple[str, int]  # a text and its class, or -1 if it has none


class TextTable(TableSource):
    """A batch is a dict of `input_ids`, `attention_mask` and `labels`. configs/data/text_table.yaml has the options."""

    gives = "labelled texts"
    preparation = "Token ids from tokenizers.Tokenizer.from_str(fitted.tokenizer), which also cuts and pads."
    tokenizer: "Tokenizer"  # fetched in a new run, and then stored in the checkpoint

    def __init__(
        self,
        path: str | None,
        text: str,
        target: str,
        encoder: str,
        max_length: int = 128,
        **kwargs: Unpack[TableOptions],
    ) -> None:
        super().__init__(path, target, **kwargs)
        extras.require("text", "transformers", purpose="Classifying texts")
        self.text = plain_name(text)
        self.encoder = str(encoder)
        self.max_length = max_length
        if self.text == self.target or max_length < 4:
            raise UsageError("data.text and data.target must be two columns, and data.max_length at least 4.")
        # Stored in the checkpoint, so that evaluating and resuming download nothing.
        self.classes: list[str] = []
        self.architecture = ""

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.model_args() | {"tokenizer": self.tokenizer.to_str()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        from tokenizers import Tokenizer

        super().load_state_dict(state_dict)
        self.classes = state_dict["classes"]
        self.architecture = state_dict["architecture"]
        self.tokenizer = Tokenizer.from_str(state_dict["tokenizer"])

    def model_args(self) -> dict[str, object]:
        return {"classes": self.classes, "architecture": self.architecture}

    def identifiers(self, split: str) -> dict[str, list[str]]:
        return super().identifiers(split) | {"text": [self._texts[row] for row in self.rows[split]]}

    def made_up_batch(self) -> dict[str, Tensor]:
        """Return texts of several lengths, so that `lockstep export` does not need the file."""
        return self.collate([("This text is made up. " * count, 0) for count in (1, 2, 3)])

    def load_table(self) -> dict[str, list[Sample]]:
        is_new_run = not self.classes
        if self.path is None:
            sheet = docstring_table()
        else:
            sheet = self.read([self.text], is_trained=not is_new_run, text=self.text)
        cells = Cells(sheet, self.missing)
        sheet.require(self.text, "data.text names")
        self._texts = sheet.columns[self.text].to_pylist()
        if is_new_run:
            sheet.require(self.target, "data.target names")
            self.classes = fit_classes(cells, self.target)
        if self.target in sheet.columns:
            labels = class_numbers(cells, self.target, self.classes)
        else:
            labels = np.full(sheet.row_count, -1)
        labelled = np.flatnonzero(labels >= 0)
        notice(f"Read {len(labels):,} texts, of which {len(labelled):,} have one of {len(self.classes)} classes.")

        keys = fingerprints(map(plain_name, self._texts))  # texts that differ only in case or spacing are copies
        digest = hashlib.sha256(keys.tobytes() + labels.tobytes()).hexdigest()
        if is_new_run:
            self.draw_rows(cells, labelled, copy_groups(keys[labelled]))
        self.rows = self.settle_rows(cells, keys, digest, labelled)
        if self.path is not None:  # with no file of the user's to line up with, the test rows are predicted
            self.rows["predict"] = np.arange(len(labels))
        self.keep_for_predictions(sheet, [self.text])

        if is_new_run:
            self._fetch_tokenizer()
        splits = {}
        for name, rows in self.rows.items():
            splits[name] = [(self._texts[row], int(labels[row])) for row in rows]
        return splits

    def collate(self, samples: list[Sample]) -> dict[str, Tensor]:
        encoded = self.tokenizer.encode_batch([text for text, _ in samples])
        return {
            "input_ids": torch.tensor([each.ids for each in encoded]),
            "attention_mask": torch.tensor([each.attention_mask for each in encoded]),
            "labels": torch.tensor([label for _, label in samples]),
        }

    def _fetch_tokenizer(self) -> None:
        from transformers import AutoConfig, AutoTokenizer

        try:
            config = AutoConfig.from_pretrained(self.encoder, trust_remote_code=False)
            fetched = AutoTokenizer.from_pretrained(self.encoder, trust_remote_code=False)
            self.tokenizer = fetched.backend_tokenizer
            self.tokenizer.enable_padding(pad_id=fetched.pad_token_id, pad_token=fetched.pad_token)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise UsageError(
                f"Cannot get the tokenizer of {self.encoder} ({' '.join(str(error).split())[:200]}). Set model.encoder "
                "to an encoder on the Hugging Face hub, such as distilbert/distilbert-base-uncased, or to its folder."
            ) from error
        # Without any tokenizer files, transformers makes one that knows its special tokens and a space at most.
        words = fetched.get_vocab().keys() - fetched.get_added_vocab().keys() - set(fetched.all_special_tokens)
        if len(words) < 2:
            raise UsageError(
                f"{self.encoder} has no tokenizer files, so every word would be unknown. "
                "Save the tokenizer into that folder too, with tokenizer.save_pretrained(FOLDER)."
            )
        self.tokenizer.enable_truncation(min(self.max_length, fetched.model_max_length))
        self.architecture = config.to_json_string(use_diff=False)
