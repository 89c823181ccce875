"""Shows what the model answers to a few held-out prompts."""

import textwrap
from pathlib import Path
from typing import Any

from lockstep import notice
from lockstep.files import write_atomically
from lockstep.lightning_api import pl

WIDTH = 100  # of a text in the terminal


class SampleAnswers(pl.Callback):
    """Writes val_answers.txt after each validation, and test_answers.txt after the test."""

    def __init__(self, dirpath: str, rows: int = 4) -> None:
        self.dirpath = Path(dirpath)
        self.rows = rows

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self._write(trainer, pl_module, "val")

    def on_test_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._write(trainer, pl_module, "test")

    def _write(self, trainer: Any, model: Any, split: str) -> None:
        if self.rows < 1:
            return
        prompts, targets = trainer.datamodule.first_texts(split, self.rows)
        with trainer.precision_plugin.forward_context():
            answers = model.answer(prompts)  # on all ranks: each may hold some weights
        if not trainer.is_global_zero:
            return
        samples = [
            {"Prompt": prompt, "Answer": answer, "Target": target}
            for prompt, answer, target in zip(prompts, answers, targets, strict=True)
        ]
        paragraphs = ["".join(f"{label}: {text}\n" for label, text in sample.items()) for sample in samples]
        path = self.dirpath / f"{split}_answers.txt"
        write_atomically(path, "\n".join(paragraphs))
        if split == "val":
            notice(f"Each validation writes {len(samples)} answers to {path}.", once=True)
        else:
            lines = [f"  {label}: {textwrap.shorten(text, WIDTH)}" for label, text in samples[0].items()]
            notice("\n".join([f"The first answer in {path.name}:", *lines]))
