"""A pretrained causal language model that learns to answer prompts through low-rank adapters (LoRA)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.optim import Optimizer
from torchmetrics import MeanMetric

import lockstep
from lockstep import UsageError, extras, notice
from lockstep_examples.data.prompt_table import Batch
from lockstep_examples.hugging_face import base_model
from lockstep_examples.hugging_face.chat import IGNORED, Chat
from lockstep_examples.hugging_face.exporter import LoraExporter

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class Perplexity(MeanMetric):
    """Takes losses, each with its number of tokens as the weight."""

    def compute(self) -> Tensor:
        return super().compute().exp()


class LoRA(lockstep.Module):
    """configs/model/lora.yaml has the options. The data gives the other arguments, so that a checkpoint has them."""

    takes = "prompts and answers"
    locations = ("name",)  # `lockstep export` takes this option anew, for a base model that has moved

    def __init__(
        self,
        name: str,
        architecture: str,
        tokenizer: str,
        folders: Mapping[str, str],
        rank: int = 8,
        alpha: float = 16,
        dropout: float = 0.0,
        targets: str | Sequence[str] = base_model.ALL_LINEAR,
        base_dtype: str = "float32",
        gradient_checkpointing: bool = False,
        max_new_tokens: int = 64,
    ) -> None:
        super().__init__()
        extras.require("lora", "transformers", "peft", purpose="Fine-tuning a language model")
        if base_dtype not in DTYPES:
            raise UsageError(f"model.base_dtype={base_dtype} is not valid. It must be float32 or bfloat16.")
        self.positions = base_model.positions_of(architecture) or math.inf
        if not 0 < max_new_tokens < self.positions:
            raise UsageError(f"model.max_new_tokens must be above 0, and below the model's {self.positions} positions.")
        self.name = base_model.located(str(name), folders)
        self.architecture = architecture
        self.max_new_tokens = max_new_tokens
        self.chat = Chat(tokenizer)

        base = base_model.build(architecture, DTYPES[base_dtype])
        base.generation_config.update(eos_token_id=self.chat.end_ids, pad_token_id=self.chat.pad_id)
        if gradient_checkpointing:
            base.activation_checkpointing_enable()
        self.net = base_model.with_adapters(base, rank, alpha, dropout, targets).train()
        self.strict_loading = False  # a checkpoint has only the adapters

        # A NaN stays one. The default would leave it out.
        self.perplexity = Perplexity(nan_strategy=math.nan).set_dtype(torch.float64)
        self.answer_tokens: list[int] = []  # of each batch since the last optimizer step

    def load_pretrained(self) -> None:
        base_model.fill(self.net, self.name, self.architecture)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if ".lora_" in key}

    def exporter(self) -> LoraExporter:
        return LoraExporter(self.net, self.chat, self.name, self.architecture)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, last: int = 0) -> Tensor:
        """Return the logits of the `last` columns, or with 0 of all."""
        output = self.net(input_ids=input_ids, attention_mask=attention_mask, use_cache=False, logits_to_keep=last)
        return output.logits[:, -last:]  # a few architectures compute them all

    def loss(self, batch: Batch) -> Tensor:
        """Return the mean loss over the tokens of the batch's answers."""
        # Logits are a step's largest tensor, so there are none for the columns before the first answer.
        next_tokens = pad(batch["labels"][:, batch["shortest_prompt"] :], (0, 1), value=IGNORED)
        logits = self(batch["input_ids"], batch["attention_mask"], last=next_tokens.shape[1])
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return cross_entropy(logits.flatten(0, 1), next_tokens.flatten(), ignore_index=IGNORED)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self.log("train/loss", loss, prog_bar=True)
        # Accumulated batches count by their tokens, as in one large batch. Their total is known only at the end.
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.answer_tokens = []
        self.answer_tokens.append(batch["answer_tokens"])
        return loss * (self.answer_tokens[-1] / self.answer_tokens[0])

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Make the gradient a mean over all tokens. Lightning has divided each loss by the number of batches."""
        batches = self.trainer.accumulate_grad_batches
        if batches > 1:
            for weight in self.parameters():
                if weight.grad is not None:
                    weight.grad.mul_(batches * self.answer_tokens[0] / sum(self.answer_tokens))

    def evaluation_step(self, batch: Batch, stage: str) -> None:
        loss = self.loss(batch)
        self.perplexity.update(loss, weight=batch["answer_tokens"])
        self.log(f"{stage}/loss", loss, batch_size=batch["answer_tokens"], prog_bar=True)
        self.log(f"{stage}/perplexity", self.perplexity)

    def predict_step(self, batch: Batch, batch_idx: int) -> dict[str, list[str]]:
        return {"prediction": self.generate(batch["prompt_ids"], batch["prompt_mask"])}

    def answer(self, prompts: Sequence[str]) -> list[str]:
        """Return the model's answer to each prompt."""
        batch = self.chat.for_answering(self.chat.encode(prompts, [""] * len(prompts)))
        return self.generate(batch["prompt_ids"].to(self.device), batch["prompt_mask"].to(self.device))

    def generate(self, prompt_ids: Tensor, prompt_mask: Tensor) -> list[str]:
        """Continue each prompt by greedy decoding."""
        width = int(min(prompt_ids.shape[1], self.positions - self.max_new_tokens))
        if width < prompt_ids.shape[1]:
            notice(f"Of a long prompt the model sees the last {width} tokens, to leave room to answer.", once=True)
        tokens = self.net.generate(
            input_ids=prompt_ids[:, -width:],
            attention_mask=prompt_mask[:, -width:],
            max_new_tokens=self.max_new_tokens,
            do_sample=False,
        )
        return self.chat.decode(tokens[:, width:])
