"""Follows the guides in docs/ as they are written, in an empty folder."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from harness import Job, evaluate, metrics, train
from PIL import Image
from subjects import layout

from lockstep.run import cli
from lockstep_examples.data.digits import Digits

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def prose(page):
    """The page without its blocks of code, in which `#` starts no heading."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    """As GitHub makes them from the headings."""
    found = set()
    for heading in re.findall(r"^#+ (.+)$", prose(page), re.M):
        name = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        anchor = name
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{name}-{repeats}"
        found.add(anchor)
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def section(page, heading):
    """The text under a heading of the second level."""
    _, rest = (DOCS / page).read_text().split(f"\n## {heading}\n")
    return rest.partition("\n## ")[0]


def save_files(guide, folder):
    files = re.findall(r"ave this as `([^`]+)`[^\n]*\n\n```\w+\n(.*?)```", guide, re.S)
    for name, content in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def shell(script, folder):
    """Run it as a user with this environment activated and no GPU, and return what it prints."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, env=environment, text=True)


def follow(guide, folder):
    """Save the guide's files, run its commands, and return what they print."""
    save_files(guide, folder)
    return shell("".join(re.findall(r"```bash\n(.*?)```", guide, re.S)), folder)


@pytest.mark.slow
def test_the_guides_model_learns_predicts_and_agrees_across_strategies(tmp_path):
    printed = follow(section("extending.md", "Add a model and data"), tmp_path)

    assert "OK: every layout computes what one device does." in printed
    trained, again = (json.loads((tmp_path / "outputs" / name / "metrics.json").read_text()) for name in ("a", "b"))
    assert again["test/accuracy"] == trained["test/accuracy"] > 0.95
    with (tmp_path / "outputs" / "b" / "predictions.csv").open() as file:
        assert len(list(csv.DictReader(file))) == trained["test/samples"] == 300


@pytest.mark.slow
def test_the_guides_callback_sees_whole_batches_under_ddp_and_keeps_its_state_in_a_resume(tmp_path):
    follow(section("extending.md", "Add a callback"), tmp_path)

    run = tmp_path / "outputs" / "counted"
    labels = Digits().load()["train"].tensors[1]
    assert json.loads((run / "labels.json").read_text()) == (2 * labels.bincount()).tolist()
    assert pd.read_csv(run / "metrics.csv")["train/samples_seen"].dropna().tolist() == [4000, 8000]


@pytest.mark.slow
def test_the_guides_stages_find_a_rate_and_fit_twice_on_two_ranks_and_in_a_rerun(tmp_path):
    follow(section("extending.md", "Add a stage"), tmp_path)

    staged, again = (tmp_path / "outputs" / name for name in ("staged", "again"))
    assert metrics(again) == pytest.approx(metrics(staged), abs=5e-3)  # in float32, a digit or two may fall otherwise
    assert metrics(staged)["test/accuracy"] > 0.8
    last = torch.load(again / "checkpoints" / "last.ckpt", weights_only=True)
    assert last["optimizer_states"][0]["param_groups"][0]["initial_lr"] == metrics(staged)["lr"] / 10


def weights_of_runs(folder):
    """The state dict of each run that a Trainer with Lightning's default logger has saved there."""
    paths = sorted(folder.glob("lightning_logs/version_*/checkpoints/*.ckpt"))
    return [torch.load(path, weights_only=True)["state_dict"] for path in paths]


@pytest.mark.slow
def test_a_lightning_2_script_gets_one_devices_weights_from_the_strategy_alone(tmp_path):
    pytest.importorskip("lightning")
    follow(section("moving-over.md", "From Lightning 2"), tmp_path)
    shell("sed -i s/devices=2/devices=1/ fit.py && python fit.py", tmp_path)

    on_two, on_one = weights_of_runs(tmp_path)
    torch.testing.assert_close(on_two, on_one)


@pytest.mark.slow
def test_lightning_cli_gets_one_devices_weights_from_one_setting(tmp_path):
    pytest.importorskip("lightning")
    pytest.importorskip("jsonargparse")
    save_files(section("moving-over.md", "From Lightning 2"), tmp_path)
    follow(section("moving-over.md", "From LightningCLI"), tmp_path)
    shell("python main.py fit --config=lightning_logs/version_0/config.yaml --trainer.devices=1", tmp_path)

    from_option, from_file, on_one = weights_of_runs(tmp_path)
    torch.testing.assert_close(from_option, on_one)
    torch.testing.assert_close(from_file, on_one)


@pytest.mark.slow
def test_a_lightning_2_projects_classes_learn_under_lockstep_train(tmp_path):
    pytest.importorskip("lightning")
    save_files(section("moving-over.md", "From Lightning 2"), tmp_path)
    follow(section("moving-over.md", "Using `lockstep train` as well"), tmp_path)

    assert metrics(tmp_path / "outputs" / "moved")["val_loss"] < 0.05  # a constant prediction scores 1/8


@pytest.mark.slow
def test_a_hugging_face_models_padded_loss_is_that_of_one_device_with_nothing_declared(tmp_path):
    transformers = pytest.importorskip("transformers")
    shutil.copytree(Path(__file__).parent / "data" / "own_language_model", tmp_path, dirs_exist_ok=True)
    sizes = {"vocab_size": 384, "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "tiny")
    (tmp_path / "lines.txt").write_text("\n".join(f"{at}" + ("ab" * 30 if at % 3 else "xy") for at in range(40)))

    options = ("experiment=finetune", "model.name=tiny", "data.shards=null", "optimizer=sgd", "optimizer.lr=0.5")
    for name in ("single1", "dp3"):
        job = train(*options, *layout(name), "strict=true", f"output_dir={name}", cwd=tmp_path).succeeds()
    assert "Warning" not in job.output
    assert metrics(tmp_path / "dp3") == pytest.approx(metrics(tmp_path / "single1"), abs=1e-5)

    shutil.rmtree(tmp_path / "tiny")
    evaluate("ckpt_path=single1/checkpoints/best.ckpt", "output_dir=eval", cwd=tmp_path, HF_HUB_OFFLINE="1").succeeds()
    assert metrics(tmp_path / "eval") == pytest.approx(metrics(tmp_path / "single1"), abs=1e-5)

    saving = (tmp_path / "save.py").read_text().replace("outputs/a", "single1")
    Job(lambda _: exec(saving, {}) or 0, cwd=tmp_path).succeeds()
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "my-model")
    assert saved("xy").input_ids == transformers.ByT5Tokenizer()("xy").input_ids
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "bare")
    train(*options, "model.name=bare", cwd=tmp_path).refuses("bare has no tokenizer files")


def last_snippet(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.S)[-1]


@pytest.mark.slow
def test_the_exports_snippet_gives_what_eval_predicts(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    draw = np.random.default_rng(0)
    for at in range(24):  # of odd sizes, some turned by EXIF and some transparent
        path = tmp_path / "pets" / ("cat", "dog")[at % 2] / f"{at}.{'jpg' if at % 3 else 'png'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(draw.integers(256, size=(5, 5, 3 if at % 3 else 4), dtype=np.uint8))
        exif = Image.Exif()
        exif[0x0112] = 1 + at % 8
        blotches.resize(tuple(draw.integers(50, 120, size=2).tolist())).save(path, exif=exif)
    options = "experiment=image_classifier", "data=image_folder", "data.root=pets", "data.size=32", "data.batch_size=4"
    train(*options, "trainer.max_epochs=6", "callbacks=none", "output_dir=run", cwd=tmp_path).succeeds()
    weights = "ckpt_path=run/checkpoints/last.ckpt"
    evaluate(weights, "data.images=pets", "output_dir=eval", cwd=tmp_path).succeeds()
    Job(lambda arguments: cli.export(arguments), weights, "output=model.onnx", cwd=tmp_path).succeeds()

    monkeypatch.chdir(tmp_path)
    predictions = pd.read_csv("eval/predictions.csv")
    assert predictions["confidence"].std() > 0.01  # so that another preparation would show
    for row in predictions.itertuples():
        shutil.copy(f"pets/{row.file}", "new.jpg")
        found = {}
        exec(last_snippet("export.md"), found)
        chances = np.exp(found["logits"][0]) / np.exp(found["logits"][0]).sum()
        assert (chances.argmax(), chances.max()) == (row.prediction, pytest.approx(row.confidence, abs=1e-5))
