"""A user's own code around a Hugging Face model, as release 0.2.0 documents it. It must keep working."""

from pathlib import Path
from tempfile import TemporaryDirectory

from torch.utils.data import Subset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import lockstep


class Lines(lockstep.DataModule):
    def __init__(self, path: str, name: str, max_length: int, **kwargs):
        super().__init__(**kwargs)
        self.path, self.name, self.max_length = path, name, max_length
        self.files = {}  # the tokenizer and the model's config, which each checkpoint keeps

    def state_dict(self):
        return {"files": self.files}

    def load_state_dict(self, state):
        self.files = state["files"]

    def model_args(self):
        return {"config": self.config.to_dict()}

    def load_tokenizer_and_config(self):
        with TemporaryDirectory() as folder:
            for name, content in self.files.items():
                Path(folder, Path(name).name).write_bytes(content)
            source = folder if self.files else self.name
            self.tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            if len(self.tokenizer.get_vocab().keys() - self.tokenizer.get_added_vocab().keys()) < 2:
                raise lockstep.UsageError(f"{self.name} has no tokenizer files. Save the tokenizer there too.")
            self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
            self.config = AutoConfig.from_pretrained(source, trust_remote_code=False)
            for part in (self.tokenizer, self.config):
                part.save_pretrained(folder)
            self.files = {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}

    def load(self):
        self.load_tokenizer_and_config()
        lines = [line for line in Path(self.path).read_text(encoding="utf-8").splitlines() if line.strip()]
        splits = zip(("train", "val", "test"), self.split(len(lines), 0.1, 0.1), strict=True)
        return {name: Subset(lines, rows.tolist()) for name, rows in splits}

    def collate(self, lines):
        tokens = self.tokenizer(lines, padding=True, truncation=True, max_length=self.max_length, return_tensors="pt")
        ids, mask = tokens["input_ids"], tokens["attention_mask"]
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


class LanguageModel(lockstep.Module):
    def __init__(self, name: str, config: dict):
        super().__init__()
        self.name = name
        self.net = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).float()

    def load_pretrained(self):  # for a new run only: resuming and evaluating download nothing
        self.net.load_state_dict(AutoModelForCausalLM.from_pretrained(self.name).state_dict())

    def training_step(self, batch, batch_idx):
        loss = self.net(**batch).loss
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def evaluation_step(self, batch, stage):
        self.log(f"{stage}/loss", self.net(**batch).loss, prog_bar=True)
