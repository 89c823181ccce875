"""A Hugging Face encoder, with a linear layer on the mean of its tokens."""

import json
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassAccuracy

from lockstep import UsageError, extras
from lockstep_examples.class_scores import ScoredByClass

Batch = dict[str, Tensor]


class TextClassifier(ScoredByClass):
    """`architecture` is the encoder's config as JSON. It comes from the data, so that a checkpoint has it."""

    takes = "labelled texts"
    free_axes: ClassVar = {"input_ids": {1: "length"}, "attention_mask": {1: "length"}}  # for `lockstep export`

    def __init__(self, classes: Sequence[str], architecture: str, encoder: str, dropout: float = 0.1) -> None:
        super().__init__(classes)
        extras.require("text", "transformers", purpose="Classifying texts")
        from transformers import AutoConfig, AutoModel

        # A checkpoint may be a stranger's, so its config chooses sizes, and no code or kernel to download.
        sizes = {key: value for key, value in json.loads(architecture).items() if "implementation" not in key}
        config = AutoConfig.for_model(**sizes)
        self.name = str(encoder)
        self.encoder = AutoModel.from_config(config, trust_remote_code=False).float().train()
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(config.hidden_size, len(classes)))
        self.accuracy = MulticlassAccuracy(len(classes), average="micro", validate_args=False)

    def load_pretrained(self) -> None:
        from transformers import AutoModel

        try:
            trained, found = AutoModel.from_pretrained(self.name, trust_remote_code=False, output_loading_info=True)
        except Exception as error:  # the hub, safetensors and torch share no narrower type
            cause = " ".join(str(error).split())[:200]
            raise UsageError(
                f"Cannot get the weights of {self.name} ({cause}). Check model.encoder. "
                "If its model.safetensors or pytorch_model.bin is damaged, copy or download that file again."
            ) from error
        if 2 * len(found["missing_keys"]) > len(trained.state_dict()):  # transformers would draw them at random
            raise UsageError(f"The weights in {self.name} are not those of its config.json. Check model.encoder.")
        self.encoder.load_state_dict(trained.state_dict())

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        is_text = attention_mask[:, :, None].to(tokens.dtype)
        return self.head((tokens * is_text).sum(1) / is_text.sum(1).clamp(min=1))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = cross_entropy(self(batch["input_ids"], batch["attention_mask"]), batch["labels"])
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def evaluation_step(self, batch: Batch, stage: str) -> dict[str, Tensor]:
        logits = self(batch["input_ids"], batch["attention_mask"])
        labels = batch["labels"]
        self.accuracy.update(logits.argmax(1), labels)
        self.count_classes(logits.argmax(1), labels)
        self.log(f"{stage}/loss", cross_entropy(logits, labels))
        self.log(f"{stage}/accuracy", self.accuracy, prog_bar=True)
        return {"prediction": logits.argmax(1), "target": labels}

    def predict_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor | list[str]]:
        confidence, best = self(batch["input_ids"], batch["attention_mask"]).softmax(1).max(1)
        return {"prediction": [self.classes[at] for at in best.tolist()], "confidence": confidence}
