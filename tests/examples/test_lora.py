"""`experiment=lora` against plain peft and transformers, across layouts and a resume, and through its export."""

import json
import multiprocessing
import shutil
import sys

import pandas as pd
import pytest
import tiny_decoder
import torch
from harness import Job, assert_same, checkpoint, metrics, on
from subjects import layout
from torch.utils.data import DataLoader

import lockstep
from lockstep.run import cli
from lockstep.run.export.to_folder import export_folder
from lockstep_examples.data.prompt_table import PromptTable
from lockstep_examples.models.lora import LoRA

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
ROWS = [{"q": f"Count to {at}" + "!" * (at % 3), "a": " ".join(map(str, range(1 + at % 7)))} for at in range(20)]
NEW_TOKENS = 5


def write_rows(folder):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return folder / "rows.jsonl"


def ours(folder, kind="llama", **options):
    base = tiny_decoder.save(folder / "base", kind)
    data = PromptTable(write_rows(folder), "q", "a", base)
    data.setup("fit")
    model = LoRA(base, **data.model_args(), max_new_tokens=NEW_TOKENS, **options)
    model.load_pretrained()
    return model, data


def their_loss(net, tokenizer, rows):
    """transformers' own loss on one batch of the tiny Llama, in which a byte is a token."""
    texts = [f"<turn>u\n{row['q']}<end>\n<turn>a\n{row['a']}<end>" for row in rows]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    labels = torch.full_like(batch.input_ids, -100)
    for at, (row, end) in enumerate(zip(rows, batch.attention_mask.sum(1), strict=True)):
        answer = slice(end - len(row["a"]) - 1, end)
        labels[at, answer] = batch.input_ids[at, answer]
    return net(**batch, labels=labels).loss


def their_answer(net, tokenizer, prompt):
    """One prompt at a time, so without padding."""
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = net.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    ("name", "accumulate", "options"), [("dp1", 1, {}), ("dp2", 3, {"gradient_checkpointing": True})]
)
def test_accumulated_batches_give_the_weights_of_a_plain_peft_loop_on_large_ones(name, accumulate, options, tmp_path):
    model, data = ours(tmp_path, rank=2, alpha=6, targets=["q_proj", "down_proj"], **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "down_proj"])
    net = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config)
    peft.set_peft_model_state_dict(net, peft.get_peft_model_state_dict(model.net, save_embedding_layers=False))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for start in (0, 6, 12):  # the last step has only four rows
        optimizer.zero_grad()
        their_loss(net, tokenizer, ROWS[:16][start : start + 6]).backward()
        optimizer.step()

    model.make_optimizer = lambda weights: torch.optim.SGD(weights, lr=0.1)
    loader = DataLoader(data.splits["predict"][:16], 6 // accumulate, collate_fn=data.collate)
    settings = {"max_epochs": 1, "precision": "32-true", "accumulate_grad_batches": accumulate}
    on(name, lambda make_trainer: make_trainer(**settings).fit(model, loader))
    assert all(weight.abs().max() > 1e-3 for key, weight in net.named_parameters() if "lora_B" in key)
    assert_same(model.net.state_dict(), net.state_dict(), 1e-5)


def test_the_loss_and_the_perplexity_are_means_over_all_tokens_of_the_split(tmp_path):
    model, data = ours(tmp_path)
    loader = DataLoader(data.splits["predict"], 3, collate_fn=data.collate)
    [[found]] = on("dp2", lambda make_trainer: make_trainer().test(model, loader, verbose=False))
    net = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    loss = their_loss(net, transformers.AutoTokenizer.from_pretrained(tmp_path / "base"), ROWS)
    assert found == pytest.approx({"test/loss": loss.item(), "test/perplexity": loss.exp().item()}, rel=1e-5)


def test_an_answer_stops_at_the_end_of_its_turn(tmp_path):
    model, _ = ours(tmp_path)
    tokenizer = model.chat.tokenizer
    written = tokenizer(["Yes<end>\n<turn>u", "No, or not"], return_tensors="pt", padding=True).input_ids
    assert model.net.generation_config.eos_token_id == tokenizer.convert_tokens_to_ids(["<end>", "<|endoftext|>"])
    assert model.chat.decode(torch.cat([written[:1, -7:], written[1:, :7]])) == ["Yes", "No, or"]


@pytest.mark.parametrize(("kind", "base_dtype"), [("gpt2", "float32"), ("llama", "bfloat16")])
@pytest.mark.parametrize("merge", [False, True])
def test_an_exported_folder_answers_as_the_model_does(kind, base_dtype, merge, tmp_path):
    model, _ = ours(tmp_path, kind, base_dtype=base_dtype)
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}
    assert {weight.dtype for weight in model.parameters() if not weight.requires_grad} == {getattr(torch, base_dtype)}
    prompts = [row["q"] for row in ROWS[8:12]]
    untrained = model.eval().answer(prompts)
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.copy_(0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
        exporter = model.exporter()
        expected = model.answer(prompts)
        export_folder(exporter, tmp_path / "new" / "folder", merge)

    assert (tmp_path / "new/folder/adapter_model.safetensors").exists() != merge
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "new/folder")
    net = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "new/folder", dtype=torch.float32)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "new/folder").eos_token_id == model.chat.end_ids
    assert len({file.stat().st_mode for file in (tmp_path / "new/folder").iterdir()}) == 1
    if merge or base_dtype == "float32":  # else the base has digits that the training's had lost
        assert [their_answer(net, tokenizer, prompt) for prompt in prompts] == expected != untrained


@pytest.mark.parametrize("fault", ["other weights", "full disk"])
def test_an_export_that_is_wrong_or_fails_leaves_nothing(fault, tmp_path):
    exporter = ours(tmp_path)[0].exporter()
    before = set(tmp_path.iterdir())
    if fault == "other weights":
        tiny_decoder.save(tmp_path / "base", seed=1)
    else:
        exporter.net.save_pretrained = lambda *_, **__: open("/dev/full", "wb", buffering=0).write(b"x")  # noqa: SIM115
    with pytest.raises(lockstep.UsageError, match="differs" if fault == "other weights" else "No space"):
        export_folder(exporter, tmp_path / "new" / "folder", merge=False)
    assert set(tmp_path.iterdir()) == before


def _run_all(commands):
    """Each in a fork of this process, since importing transformers takes longer than a run."""
    from peft import PeftModel  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401

    for command in commands:
        sys.argv[1:] = command
        process = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(cli.main()))
        process.start()
        process.join()
        if process.exitcode:
            return process.exitcode
    return 0


def lockstep_commands(folder, *commands):
    return Job(_run_all, *commands, cwd=folder, HF_HUB_OFFLINE="1")


TRAIN = (
    *("train", "experiment=lora", "model.name=base", "data.path=rows.jsonl", "data.prompt=q", "data.answer=a"),
    *("data.batch_size=5", "optimizer.lr=0.01", "scheduler=none", f"model.max_new_tokens={NEW_TOKENS}"),
    *("model.dropout=0.2", "model.gradient_checkpointing=true", "trainer.accumulate_grad_batches=2"),
    *("trainer.precision=64-true", "callbacks=[checkpoints]"),
)
LAYOUTS = {
    "dp": layout("dp3"),
    "ddp": layout("ddp2"),
    "fsdp": (*layout("fsdp2"), "fsdp.blocks=[LlamaDecoderLayer]"),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    tiny_decoder.save(folder / "base")
    write_rows(folder)
    runs = [(*TRAIN, *options, f"output_dir={name}") for name, options in LAYOUTS.items()]
    resumed = (*TRAIN, "output_dir=resumed", "resume=true")
    runs += [(*TRAIN, "output_dir=single"), (*resumed, "trainer.max_epochs=1"), (*resumed, *LAYOUTS["fsdp"])]
    return folder, lockstep_commands(folder, *runs).succeeds().output


@pytest.mark.slow
@pytest.mark.parametrize("name", [*LAYOUTS, "resumed"])
def test_every_layout_and_a_resume_give_one_devices_weights_metrics_and_answers(name, trained):
    folder, output = trained
    assert_same(checkpoint(folder / name)["state_dict"], checkpoint(folder / "single")["state_dict"])
    assert metrics(folder / name) == pytest.approx(metrics(folder / "single"), rel=1e-9)
    for file in ("val_answers.txt", "test_answers.txt"):
        assert (folder / name / file).read_text() == (folder / "single" / file).read_text()
    assert "Resuming at step 2" in output
    assert "warn" not in output.lower() and "whole batch" not in output, output


@pytest.mark.slow
def test_a_base_that_was_named_by_a_relative_path_is_found_from_another_directory(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = lockstep.load(trained[0] / "single/checkpoints/best.ckpt")
    base = transformers.AutoModelForCausalLM.from_pretrained(trained[0] / "base")
    assert_same(model.net.get_input_embeddings().weight.float(), base.get_input_embeddings().weight.float(), 0)


@pytest.mark.slow
def test_eval_and_export_need_only_the_adapters_checkpoint_and_its_base(trained, tmp_path):
    shutil.copy(trained[0] / "single/checkpoints/best.ckpt", tmp_path)
    shutil.copytree(trained[0] / "base", tmp_path / "moved")
    assert all(".lora_" in key for key in checkpoint(trained[0] / "single")["state_dict"])
    rows = [{"id": f"r{at}", "q": "Who" + " is it" * at + "?", "a": "Two\nlines" * (at > 0)} for at in range(7)]
    pd.DataFrame(rows).to_csv(tmp_path / "new.csv", index=False)
    given = "ckpt_path=best.ckpt", "model.name=moved"
    runs = [("eval", *given, "data.path=new.csv", *layout(name), f"output_dir={name}") for name in ("ddp2", "fsdp2")]
    runs += [("export", *given, "output=adapter"), ("export", *given, "output=whole-1.5", "merge=true")]
    job = lockstep_commands(tmp_path, *runs, ("export", *given, "output=adapter")).refuses("adapter exists")
    assert "whole batch" not in job.output

    for exported, predicted in (("adapter", "ddp2"), ("whole-1.5", "fsdp2")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / exported)
        net = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / exported)
        found = pd.read_csv(tmp_path / predicted / "predictions.csv", keep_default_na=False, dtype=str)
        assert found[["id", "prompt", "target"]].values.tolist() == [list(row.values()) for row in rows]
        expected = [their_answer(net, tokenizer, row["q"]) for row in rows]
        assert [text.removeprefix("'") for text in found["prediction"]] == [text.removeprefix("'") for text in expected]
        assert len(set(expected)) > 1
        loss = their_loss(net, tokenizer, rows[1:]).item()
        assert metrics(tmp_path / predicted)["test/loss"] == pytest.approx(loss, rel=1e-5)
