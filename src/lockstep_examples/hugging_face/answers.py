"""Shows what the model answers to a few held-out prompts."""

import textwrap
from pathlib import Path
from typing import Any

from lockstep import notice
from lockstep.files import write_atomically
from lockstep.lightning_api import pl
from lockstep_examples.data.prompt_table import PromptTable

WIDTH = 100  # of a text in the terminal


class SampleAnswers(pl.Callback):
    """Writes val_answers.txt in each validation, and test_answers.txt in the test."""

    def __init__(self, dirpath: str, rows: int = 4) -> None:
        self.dirpath = Path(dirpath)
        self.rows = rows

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        # Not at the end, when weight averaging has already taken away the weights that were scored.
        if batch_idx == 0 and self.rows > 0 and not trainer.sanity_checking:
            self._write(trainer, pl_module, "test" if trainer.testing else "val")

    on_test_batch_end = on_validation_batch_end

    def _write(self, trainer: pl.Trainer, model: Any, split: str) -> None:
        """`model` has the method `answer`, as LoRA does."""
        data: PromptTable = trainer.datamodule  # type: ignore[attr-defined]  # Lightning sets it when a run starts
        prompts, targets = data.first_texts(split, self.rows)
        with trainer.precision_plugin.forward_context():
            answers = model.answer(prompts)  # on all ranks: each may hold some weights
        if not trainer.is_global_zero:
            return
        samples = [
            {"Prompt": prompt, "Answer": answer, "Target": target}
            for prompt, answer, target in zip(prompts, answers, targets, strict=True)
        ]
        path = self.dirpath / f"{split}_answers.txt"
        write_atomically(path, "\n".join(map(_paragraph, samples)))
        if split == "val":
            notice(f"Each validation writes {len(samples)} answers to {path}.", once=True)
        else:
            lines = [f"  {label}: {textwrap.shorten(text, WIDTH)}" for label, text in samples[0].items()]
            notice("\n".join([f"The first answer in {path.name}:", *lines]))


def _paragraph(sample: dict[str, str]) -> str:
    return "".join(f"{label}: {text}\n" for label, text in sample.items())
