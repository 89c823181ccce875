"""Follows the guides in docs/ as they are written, in an empty folder."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import evaluate, metrics, train
from subjects import layout

DOCS = Path(__file__).parents[1] / "docs"


def save_files(guide, folder):
    files = re.findall(r"as `([^`]+)`[^\n]*\n\n```\w+\n(.*?)```", guide, re.S)
    assert [Path(name).suffix for name, _ in files] == [".py", ".yaml"]
    for name, content in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


@pytest.mark.slow
def test_the_guides_model_learns_predicts_and_agrees_across_strategies(tmp_path):
    guide = (DOCS / "add-your-own-model.md").read_text()
    save_files(guide, tmp_path)

    script = "".join(re.findall(r"```bash\n(.*?)```", guide, re.S))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=environment, text=True)

    assert "OK: every layout computes what one device does." in printed
    trained, again = (json.loads((tmp_path / "outputs" / name / "metrics.json").read_text()) for name in ("a", "b"))
    assert again["test/accuracy"] == trained["test/accuracy"] > 0.95
    with (tmp_path / "outputs" / "b" / "predictions.csv").open() as file:
        assert len(list(csv.DictReader(file))) == trained["test/samples"] == 300


@pytest.mark.slow
def test_a_hugging_face_models_padded_loss_is_that_of_one_device_with_nothing_declared(tmp_path):
    transformers = pytest.importorskip("transformers")
    save_files((DOCS / "hugging-face.md").read_text(), tmp_path)
    sizes = {"vocab_size": 384, "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "tiny")
    (tmp_path / "lines.txt").write_text("\n".join("ab" * 30 if at % 3 else "xy" for at in range(40)))

    options = ("experiment=finetune", "model.name=tiny", "data.shards=null", "optimizer=sgd", "optimizer.lr=0.5")
    for name in ("single1", "dp3"):
        job = train(*options, *layout(name), "strict=true", f"output_dir={name}", cwd=tmp_path).succeeds()
    assert "Warning" not in job.output
    assert metrics(tmp_path / "dp3") == pytest.approx(metrics(tmp_path / "single1"), abs=1e-5)

    shutil.rmtree(tmp_path / "tiny")
    evaluate("ckpt_path=single1/checkpoints/best.ckpt", "output_dir=eval", cwd=tmp_path, HF_HUB_OFFLINE="1").succeeds()
    assert metrics(tmp_path / "eval") == pytest.approx(metrics(tmp_path / "single1"), abs=1e-5)
