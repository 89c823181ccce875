import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from harness import ROOT, Job, train

from lockstep.run import cli
from lockstep.run.loading import load

OWN_EXPORTERS = {"faster_rcnn", "faster_rcnn_small", "lora"}  # which tests/examples/ checks
EXPERIMENTS = sorted({path.stem for path in (ROOT / "configs/experiment").glob("*.yaml")} - OWN_EXPORTERS)
BRIEF = ("trainer.max_epochs=1", "trainer.limit_train_batches=2", "trainer.limit_val_batches=1", "callbacks=none")
MODELS = """
import torch
from lockstep_examples.models.classifier import Classifier

class Noisy(Classifier):
    def forward(self, pictures):
        return self.net(pictures + torch.rand_like(pictures))

class Branching(Classifier):
    def forward(self, pictures):
        return self.net(pictures if pictures.mean() > 0 else -pictures)
"""


def export(run, output, *more, **options):
    return Job(_export, f"ckpt_path={run}/checkpoints/best.ckpt", f"output={output}", *more, **options)


def _export(arguments):
    return cli.export(arguments)


def trained(folder, *overrides, **options):
    train(*overrides, *BRIEF, "trainer.limit_test_batches=0", f"output_dir={folder / 'run'}", **options).succeeds()
    return folder / "run"


def run_file(path, *inputs):
    if path.suffix == ".pt2":
        return [torch.export.load(path).module()(*inputs).detach().numpy()]
    session = onnxruntime.InferenceSession(path)
    return session.run(
        None, {each.name: value.numpy() for each, value in zip(session.get_inputs(), inputs, strict=True)}
    )


def description(path):
    return json.loads(Path(f"{path}.json").read_text())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "regression")) for name in EXPERIMENTS]
)
def test_a_shipped_model_runs_from_its_file_on_inputs_made_from_the_description_alone(name, tmp_path):
    run = trained(tmp_path, f"experiment={name}")
    model = load(run / "checkpoints/best.ckpt")
    # An ONNX file is made from the torch.export program, so two models are enough for saving that program.
    for path in [tmp_path / "model.onnx"] + [tmp_path / "model.pt2"] * (name in ("regression", "language_model")):
        job = export(run, path).succeeds()
        assert len(job.output.splitlines()) < 25 and "Warning" not in job.output, job.output
        facts, inputs = description(path), []
        for each in facts["inputs"].values():
            shape = [11 if isinstance(size, str) else size for size in each["shape"]]
            inputs.append((2 * torch.rand(shape)).to(getattr(torch, each["dtype"])))
        np.testing.assert_allclose(run_file(path, *inputs)[0], model(*inputs).detach(), rtol=1e-4, atol=1e-4)
        assert facts["preparation"] and facts.get("classes") == getattr(model, "classes", None)


@pytest.mark.slow
def test_the_detector_runs_in_onnx_on_any_number_and_size_of_pictures(tmp_path):
    tiny = ("model.weights=null", "model.min_size=64", "model.max_size=96", "model.options.box_score_thresh=0")
    few = ("model.options.box_batch_size_per_image=8", "model.options.rpn_post_nms_top_n_test=4")
    run, path = trained(tmp_path, "experiment=faster_rcnn_small", *tiny, *few), tmp_path / "model.onnx"
    export(run, path).succeeds()
    pictures = torch.rand(4, 3, 150, 70, generator=torch.Generator().manual_seed(0))
    places, boxes, labels, scores = run_file(path, pictures)
    with torch.no_grad():
        expected = load(run / "checkpoints/best.ckpt").net(list(pictures))
    for at, wanted in enumerate(expected):
        np.testing.assert_allclose(scores[places == at], wanted["scores"], atol=1e-4)
        best = np.flatnonzero(places == at)[0]
        np.testing.assert_allclose([*boxes[best], labels[best]], [*wanted["boxes"][0], wanted["labels"][0]], atol=0.01)
    assert description(path)["classes"] == ["background", *"0123456789"]
    export(run, tmp_path / "model.pt2").refuses("output=model.onnx")


@pytest.mark.parametrize(("name", "words"), [("Noisy", "differs from the trained one"), ("Branching", "not branch")])
def test_a_file_that_would_be_wrong_is_not_written(name, words, tmp_path):
    (tmp_path / "odd_models.py").write_text(MODELS)
    run = trained(tmp_path, "experiment=classifier", f"model._target_=odd_models.{name}", cwd=tmp_path)
    export(run, tmp_path / "model.pt2", cwd=tmp_path).refuses(words)
    assert not list(tmp_path.glob("*model.pt2*"))


@pytest.mark.parametrize("blocked", ["model.pt2", "model.pt2.json"])
def test_an_export_that_cannot_be_written_leaves_nothing_in_the_way_of_the_next(blocked, tmp_path):
    run = ROOT / "tests" / "data" / "released" / "classifier"
    (tmp_path / f".{blocked}.partial").symlink_to("/dev/full")
    export(run, tmp_path / "model.pt2").refuses(blocked, "No space")
    assert not list(tmp_path.iterdir())


def test_bad_options_are_refused_and_no_file_is_overwritten(tmp_path):
    (tmp_path / "old.onnx").write_text("kept")
    export(tmp_path, tmp_path / "old.onnx").refuses("old.onnx exists")
    export(tmp_path, tmp_path / "model.pt").refuses("output=model.onnx")
    export(tmp_path, tmp_path / "model.pt2", "seed=3").refuses("no option seed")
    export(tmp_path, tmp_path / "model.pt2").refuses("no checkpoint file")
    assert (tmp_path / "old.onnx").read_text() == "kept"
