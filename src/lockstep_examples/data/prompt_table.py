"""A table with a column of prompts and a column of their answers."""

import hashlib
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from lockstep import UsageError, extras, notice
from lockstep.seen import SPLITS, fingerprints
from lockstep.splits import copy_groups
from lockstep_data.tables import Cells, Sheet, TableOptions, TableSource, order_table, plain_name
from lockstep_examples.hugging_face.base_model import fetch_architecture, positions_of
from lockstep_examples.hugging_face.chat import AnsweringBatch, Chat, Example, LearningBatch, fetch_tokenizer


class Batch(LearningBatch, AnsweringBatch):
    answer_tokens: int  # how many of the labels count
    shortest_prompt: int  # in tokens


class PromptTable(TableSource):
    """configs/data/prompt_table.yaml has the options."""

    gives = "prompts and answers"

    def __init__(
        self,
        path: str | None,
        prompt: str,
        answer: str,
        model: str,
        max_length: int = 512,
        **kwargs: Unpack[TableOptions],
    ) -> None:
        super().__init__(path, answer, **kwargs)
        extras.require("lora", "transformers", "peft", purpose="Fine-tuning a language model")
        self.prompt = plain_name(prompt)
        self.model = str(model)
        self.max_length = max_length
        if self.prompt == self.target or max_length < 2:
            raise UsageError("data.prompt and data.answer must be two columns, and data.max_length at least 2.")
        # Stored in the checkpoint, so that a model which changes on the hub cannot change the tokens.
        self.architecture = ""
        self.tokenizer = ""
        self.folders: dict[str, str] = {}  # the absolute path of `model`, if that is a folder

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.model_args()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.architecture = state_dict["architecture"]
        self.tokenizer = state_dict["tokenizer"]
        self.folders = state_dict["folders"]

    def model_args(self) -> dict[str, object]:
        return {"architecture": self.architecture, "tokenizer": self.tokenizer, "folders": self.folders}

    def identifiers(self, split: str) -> dict[str, list[str]]:
        return super().identifiers(split) | {"prompt": [self._prompts[row] for row in self.rows[split]]}

    def first_texts(self, split: str, count: int) -> tuple[list[str], list[str]]:
        """Return the first prompts of a split, and their answers."""
        rows = self.rows[split][:count]
        return [self._prompts[row] for row in rows], [self._answers[row] for row in rows]

    def load_table(self) -> dict[str, list[Example]]:
        is_new_run = not self.tokenizer
        if self.path is None:
            sheet = order_table()
        else:
            sheet = self.read([self.prompt], is_trained=not is_new_run, text=self.prompt)
        cells = Cells(sheet, self.missing)
        self._prompts = self._texts(sheet, self.prompt, "data.prompt")
        if is_new_run or self.target in sheet.columns:
            self._answers = self._texts(sheet, self.target, "data.answer")
        else:
            self._answers = [""] * len(self._prompts)
        answered = self._answered_rows(sheet)
        notice(f"Read {len(self._prompts):,} prompts, of which {len(answered):,} have an answer.")

        keys = fingerprints(map(plain_name, self._prompts))
        digest = hashlib.sha256(fingerprints(self._prompts + self._answers).tobytes()).hexdigest()
        if is_new_run:
            self.draw_rows(cells, answered, copy_groups(keys[answered]))
            self.architecture = fetch_architecture(self.model)
            self.tokenizer = fetch_tokenizer(self.model)
            if Path(self.model).is_dir():
                self.folders = {self.model: str(Path(self.model).resolve())}
        self.rows = self.settle_rows(cells, keys, digest, answered)
        if self.path is not None:  # with no file of the user's to line up with, the test rows are predicted
            self.rows["predict"] = np.arange(len(self._prompts))
        self.keep_for_predictions(sheet, [self.prompt])

        self.chat = Chat(self.tokenizer)
        examples = self._cut(self.chat.encode(self._prompts, self._answers))
        has_answer = np.array([len(example.answer) > 0 for example in examples])
        splits = {}
        for name, rows in self.rows.items():
            if name in SPLITS:  # a row whose answer was cut away is still predicted
                self.rows[name] = rows[has_answer[rows]]
            splits[name] = [examples[row] for row in self.rows[name]]
        return splits

    def collate(self, samples: list[Example]) -> Batch:
        return {
            **self.chat.for_learning(samples),
            **self.chat.for_answering(samples),
            "answer_tokens": sum(len(sample.answer) for sample in samples),
            "shortest_prompt": min(len(sample.prompt) for sample in samples),
        }

    def _texts(self, sheet: Sheet, name: str, option: str) -> list[str]:
        sheet.require(name, f"{option} names")
        if name in sheet.nested:
            raise UsageError(
                f"In row {sheet.nested[name]} of {self.path}, '{name}' is a list or an object, and {option} "
                "needs a text. Give each row one prompt and one answer, as strings; json.dumps makes one of an object."
            )
        return sheet.columns[name].to_pylist()

    def _answered_rows(self, sheet: Sheet) -> np.ndarray:
        """Only an empty cell is no answer. "None", "NA" and "-" are texts like any other."""
        answered = np.flatnonzero([bool(answer) for answer in self._answers])
        for row in answered:
            if not self._prompts[row]:
                raise UsageError(
                    f"In row {sheet.lines[row]} of {self.path}, there is an answer and no '{self.prompt}'. "
                    "Fill it in, or remove the row."
                )
        return answered

    def _cut(self, examples: list[Example]) -> list[Example]:
        """Cut each answer so that its row fits the length limit.

        It loses the end of its turn too, so the model does not learn to stop there.
        """
        limit = min(self.max_length, positions_of(self.architecture) or self.max_length)
        cut = [Example(prompt, answer[: max(0, limit - len(prompt))]) for prompt, answer in examples]
        before = np.array([len(example.answer) for example in examples])
        after = np.array([len(example.answer) for example in cut])
        remedy = "Raise data.max_length." if limit == self.max_length else "The model takes no more."
        if before.any() and not after.any():
            raise UsageError(f"Every prompt with its template fills all {limit} tokens, and leaves no answer. {remedy}")
        if (after < before).any():
            emptied = np.count_nonzero(before) - np.count_nonzero(after)
            notice(
                f"Rows of more than {limit} tokens: {(after < before).sum():,}. Their answers are cut, and {emptied:,} "
                f"with nothing left are neither trained on nor scored. {remedy}"
            )
        return cut
