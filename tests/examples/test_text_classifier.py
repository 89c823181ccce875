"""The text classifier learns a table of texts, and then needs nothing but its checkpoint."""

import csv
import json
import shutil

import numpy as np
import pytest
import tiny_encoder
from harness import Job, evaluate, metrics, train

from lockstep import UsageError
from lockstep.run.export.command import export
from lockstep_examples.data.text_table import TextTable
from lockstep_examples.models.text_classifier import TextClassifier


@pytest.mark.slow
def test_new_texts_get_their_classes_from_the_checkpoint_and_from_its_export(tmp_path):
    onnxruntime, tokenizers = pytest.importorskip("onnxruntime"), pytest.importorskip("tokenizers")
    rows = [f'"{"ab"[at % 2] * (1 + at // 2)}, ok";{("-1", "007")[at % 2]}' for at in range(60)]
    (tmp_path / "old.csv").write_text("\n".join(["Review;Mood", *rows]))
    (tmp_path / "new.csv").write_text("id,review\n1,bbbbb bb\n2,aaaa\n")
    options = "data=text_table", "data.path=old.csv", "data.text=review", "data.target=mood", "output_dir=run"
    options += f"model.encoder={tiny_encoder.save(tmp_path / 'tiny')}", "optimizer.lr=0.02", "trainer.max_epochs=6"
    train("experiment=text_classifier", *options, cwd=tmp_path).succeeds()
    assert metrics(tmp_path / "run")["test/recall/007"] == metrics(tmp_path / "run")["test/accuracy"] == 1

    shutil.rmtree(tmp_path / "tiny")
    best = "ckpt_path=run/checkpoints/last.ckpt"
    evaluate(best, "data.path=new.csv", "output_dir=eval", cwd=tmp_path).succeeds()
    found = list(csv.DictReader((tmp_path / "eval/predictions.csv").read_text().splitlines()))
    assert [(row["id"], row["prediction"]) for row in found] == [("1", "007"), ("2", "-1")]

    Job(export, best, "output=model.onnx", cwd=tmp_path).succeeds()
    facts = json.loads(next(tmp_path.glob("model*.json")).read_text())
    encoded = tokenizers.Tokenizer.from_str(facts["fitted"]["tokenizer"]).encode_batch(["bbbbb bb", "aaaa"])
    inputs = {"input_ids": [each.ids for each in encoded], "attention_mask": [each.attention_mask for each in encoded]}
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    assert [facts["classes"][at] for at in logits.argmax(1)] == ["007", "-1"]
    assert np.exp(logits).max(1) / np.exp(logits).sum(1) == pytest.approx([float(r["confidence"]) for r in found], 1e-4)
    assert "seen" not in facts["fitted"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "deberta-v2", "albert", "mpnet"])
def test_an_encoder_folder_without_its_tokenizer_is_refused(kind, tmp_path):
    pytest.importorskip("transformers").AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="tokenizer"):
        TextTable(None, "text", "label", tmp_path)._fetch_tokenizer()


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["cut short", "another model's"])
def test_damaged_or_foreign_weights_in_an_encoder_folder_are_named(damage, tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    weights = tiny_encoder.save(tmp_path) / "model.safetensors"
    if damage == "cut short":
        weights.write_bytes(weights.read_bytes()[:-100])
    else:
        safetensors.save_file({"other.weight": np.ones(3, "float32")}, weights, {"format": "pt"})
    model = TextClassifier("ab", (tmp_path / "config.json").read_text(), tmp_path)
    with pytest.raises(UsageError, match="model.safetensors" if damage == "cut short" else "not those of its config"):
        model.load_pretrained()
