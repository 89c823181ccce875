"""Fine-tunes a language model on two ranks, with `experiment=lora` and with transformers.Trainer on the same recipe.

python benchmarks/lora.py [OVERRIDE ...]     such as trainer.accumulate_grad_batches=2

Both sides get the same tokens. Each shuffles in its own way.
"""

import ctypes
import json
import os
import sys
from functools import partial
from pathlib import Path

import peft
import pytorch_lightning as pl
import torch
import transformers
from timing import GPUS, ends, in_turns, mark, now, run, typical
from torch.nn.parallel import DistributedDataParallel

from lockstep.config import build, settings
from lockstep.config.request import Request
from lockstep.run import scripts, train_command
from lockstep.tables import table
from lockstep_examples.hugging_face.chat import IGNORED

RANKS = 2


def end_turn(*_):
    """Give the step's memory back while the other side works, outside the time that is measured."""
    end = now()
    ctypes.CDLL(None).malloc_trim(0)
    mark()
    ends[-1] = end


def clock():
    return pl.callbacks.LambdaCallback(on_before_optimizer_step=end_turn)


def ours(spec, overrides):
    own = ["+callbacks.clock={_target_:__main__.clock}", "callbacks.answers.rows=0", "output_dir=run"]
    config = Request("train", [*overrides, *own]).compose()
    train_command.train(config, settings.resolve(config), scripts.Stages(), spec)
    result = {"step": typical()}
    if spec.rank == 0:
        result["loss"] = json.loads(Path("run/metrics.json").read_text())["test/loss"]
    return result


class Clock(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__):
        end_turn()


def theirs(spec, overrides):
    # The launcher has made the process group, and accelerate finds its place in the environment.
    os.environ.update(
        RANK=str(spec.rank), LOCAL_RANK=str(spec.rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS)
    )
    config = settings.resolve(Request("train", [*overrides, "output_dir=run"]).compose())
    data = build.data(config)
    data.setup("fit")
    options = config["model"]
    base = transformers.AutoModelForCausalLM.from_pretrained(options["name"], dtype=options["base_dtype"])
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options["rank"],
        lora_alpha=options["alpha"],
        lora_dropout=options["dropout"],
        target_modules=options["targets"],
    )
    pl.seed_everything(config["seed"])
    net = peft.get_peft_model(base, adapters)
    arguments = transformers.TrainingArguments(
        output_dir="run",
        use_cpu=not GPUS,
        ddp_backend="nccl" if GPUS else "gloo",
        ddp_find_unused_parameters=False,
        seed=config["seed"],
        per_device_train_batch_size=config["data"]["batch_size"] // RANKS,
        gradient_accumulation_steps=config["trainer"]["accumulate_grad_batches"],
        num_train_epochs=config["trainer"]["max_epochs"],
        max_steps=config["trainer"]["max_steps"],
        max_grad_norm=config["trainer"]["gradient_clip_val"],
        bf16=config["trainer"]["precision"] == "bf16-mixed",
        gradient_checkpointing=options["gradient_checkpointing"],
        learning_rate=config["optimizer"]["lr"],
        weight_decay=config["optimizer"]["weight_decay"],
        optim="adamw_torch_fused",
        lr_scheduler_type="cosine",
        warmup_steps=config["scheduler"]["warmup"],
        save_strategy="no",
        remove_unused_columns=False,
        report_to=[],
    )
    collate = data.chat.for_learning
    trainer = transformers.Trainer(net, arguments, collate, data.splits["train"], callbacks=[Clock()])
    trainer.train()
    assert arguments.world_size == RANKS and isinstance(trainer.model_wrapped, DistributedDataParallel)
    return {"step": typical(), "loss": loss_per_token(net.eval(), collate, data.splits["test"])}


@torch.no_grad()
def loss_per_token(net, collate, examples):
    total, tokens = 0.0, 0
    for example in examples:
        batch = {key: value.to(net.device) for key, value in collate([example]).items()}
        count = (batch["labels"] != IGNORED).sum().item()
        total += net(**batch).loss.item() * count
        tokens += count
    return total / tokens


if __name__ == "__main__":
    given = ["experiment=lora", *sys.argv[1:]]
    sides = {"transformers.Trainer": theirs, "experiment=lora": ours}
    results = in_turns([partial(run, side, given, strategy="ddp", devices=RANKS, threads=1) for side in sides.values()])
    rows = [["", "test loss", "seconds a step", "times Trainer's", "peak MB on rank 0"]]
    for name, result in zip(sides, results, strict=True):
        ratio = result["step"] / results[0]["step"]
        rows.append([name, result["loss"], f"{result['step']:.2f}", f"{ratio:.2f}", round(result["memory"])])
    print(table(rows))
