"""A table with a column of texts and a column of their classes."""

import ast
import hashlib
import sysconfig
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lockstep import UsageError, extras, notice
from lockstep.seen import fingerprints
from lockstep.splits import copy_groups
from lockstep_examples.data.table_cells import Cells
from lockstep_examples.data.table_columns import class_numbers, fit_classes, require
from lockstep_examples.data.table_layout import plain_name
from lockstep_examples.data.table_sheet import TEXT, Sheet
from lockstep_examples.data.table_source import TableSource

PACKAGES = ("asyncio", "email", "logging", "xml")  # of Python's own library


class TextTable(TableSource):
    """A batch is a dict of `input_ids`, `attention_mask` and `labels`. configs/data/text_table.yaml has the options."""

    gives = "labelled texts"
    preparation = "Token ids from tokenizers.Tokenizer.from_str(fitted.tokenizer), which also cuts and pads."

    def __init__(
        self, path: str | None, text: str, target: str, encoder: str, max_length: int = 128, **kwargs: Any
    ) -> None:
        super().__init__(path, target, **kwargs)
        extras.require("text", "transformers", purpose="Classifying texts")
        self.text, self.encoder, self.max_length = plain_name(text), str(encoder), max_length
        if self.text == self.target or max_length < 4:
            raise UsageError("data.text and data.target must be two columns, and data.max_length at least 4.")
        # Stored in the checkpoint, so that evaluating and resuming download nothing.
        self.classes: list[str] = []
        self.architecture = ""
        self.tokenizer: Any = None

    def state_dict(self) -> dict[str, Any]:
        own = {"classes": self.classes, "architecture": self.architecture}
        return super().state_dict() | own | {"tokenizer": self.tokenizer.to_str()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        from tokenizers import Tokenizer

        super().load_state_dict(state_dict)
        self.classes = state_dict["classes"]
        self.architecture, self.tokenizer = state_dict["architecture"], Tokenizer.from_str(state_dict["tokenizer"])

    def model_args(self) -> dict[str, Any]:
        return {"classes": self.classes, "architecture": self.architecture}

    def identifiers(self, split: str) -> dict[str, list[str]]:
        return super().identifiers(split) | {"text": [self._texts[row] for row in self.rows[split]]}

    def made_up_batch(self) -> dict[str, Tensor]:
        """So that `lockstep export` does not need the file."""
        return self.collate([("This text is made up. " * count, 0) for count in (1, 2, 3)])

    def load_table(self) -> dict[str, Any]:
        is_new = not self.classes
        cells = Cells(
            _docstrings() if self.path is None else self.read([self.text], not is_new, self.text), self.missing
        )
        require(cells, self.text, "data.text names")
        if is_new:
            require(cells, self.target, "data.target names")
            self.classes = fit_classes(cells, self.target)
        self._texts = cells.sheet.columns[self.text].to_pylist()
        has_target = self.target in cells.sheet.columns
        labels = class_numbers(cells, self.target, self.classes) if has_target else np.full(len(self._texts), -1)
        labelled, keys = np.flatnonzero(labels >= 0), fingerprints(map(plain_name, self._texts))
        notice(f"Read {len(labels):,} texts, of which {len(labelled):,} have one of {len(self.classes)} classes.")
        digest = hashlib.sha256(keys.tobytes() + labels.tobytes()).hexdigest()
        if is_new:
            self.draw_rows(cells, labelled, copy_groups(keys[labelled]))
        self.rows = self.settle_rows(cells, keys, digest, labelled)
        if self.path is not None:  # with no file of the user's to line up with, the test rows are predicted
            self.rows["predict"] = np.arange(len(labels))
        self.keep_for_predictions(cells.sheet, [self.text])
        if is_new:
            self._fetch_tokenizer()
        return {name: [(self._texts[row], int(labels[row])) for row in rows] for name, rows in self.rows.items()}

    def collate(self, samples: list[tuple[str, int]]) -> dict[str, Tensor]:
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
            fetched: Any = AutoTokenizer.from_pretrained(self.encoder, trust_remote_code=False)
            self.tokenizer = fetched.backend_tokenizer
            self.tokenizer.enable_padding(pad_id=fetched.pad_token_id, pad_token=fetched.pad_token)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise UsageError(
                f"Cannot get the tokenizer of {self.encoder} ({' '.join(str(error).split())[:200]}). Set model.encoder "
                "to an encoder on the Hugging Face hub, such as distilbert/distilbert-base-uncased, or to its folder."
            ) from error
        # Without any tokenizer files, transformers makes one that knows its special tokens and a space at most.
        if len(fetched.get_vocab().keys() - fetched.get_added_vocab().keys() - set(fetched.all_special_tokens)) < 2:
            raise UsageError(
                f"{self.encoder} has no tokenizer files, so every word would be unknown. "
                "Save the tokenizer into that folder too, with tokenizer.save_pretrained(FOLDER)."
            )
        self.tokenizer.enable_truncation(min(self.max_length, fetched.model_max_length))
        self.architecture = config.to_json_string(use_diff=False)


def _docstrings() -> Sheet:
    """The first paragraph of each docstring in some of Python's packages, with the package as its class."""
    notice(f"data.path is not set, so the texts are docstrings from Python's {', '.join(PACKAGES)}.")
    found = {}
    for package in PACKAGES:
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    found[" ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())] = package
    found.pop("", None)
    columns = {"text": pa.array(found, TEXT), "label": pa.array(found.values(), TEXT)}
    return Sheet(columns, np.arange(len(found)) + 1, {})
