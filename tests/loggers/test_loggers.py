"""The real W&B client, offline, and TensorBoard, read back from what they wrote."""

import json
import signal
import struct

import pandas as pd
import pytest
import torch
from harness import train, until
from PIL import Image
from subjects import TOY, layout
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7


@pytest.fixture(autouse=True)
def _wandb_home(tmp_path, monkeypatch):
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb home"))


def records(folder):
    """A .wandb file is a LevelDB log of protocol buffers."""
    found = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, at, pieces = path.read_bytes(), HEADER, b""
        while at + HEADER <= len(content):
            _, length, kind = struct.unpack_from("<IHB", content, at)
            pieces += content[at + HEADER : at + HEADER + length]
            if kind in (1, 4):  # whole, or the last piece
                found.append(Record.FromString(pieces))
                pieces = b""
            at += HEADER + length
            at += -at % BLOCK if -at % BLOCK < HEADER else 0
    return found


def of_kind(folder, kind):
    return [getattr(record, kind) for record in records(folder) if record.HasField(kind)]


def history(folder):
    return [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in of_kind(folder, "history")
    ]


@pytest.mark.slow
def test_every_logger_gets_the_same_keys_steps_and_pictures_under_every_strategy(tmp_path):
    options = (
        "experiment=classifier",
        "trainer.max_epochs=2",
        "trainer.limit_train_batches=4",
        "trainer.precision=64-true",
    )
    options += ("trainer.log_every_n_steps=2", "logger=[csv,wandb,tensorboard]", "logger.wandb.log_model=true")
    seen = []
    for name in ("single1", "dp2", "ddp2"):
        folder = tmp_path / name
        train(*options, *layout(name), f"output_dir={folder}").succeeds().leaves_nothing()
        table, rows = pd.read_csv(folder / "metrics.csv"), history(folder)
        events = EventAccumulator(str(folder / "tensorboard")).Reload()
        for key in ("train/loss", "val/accuracy", "test/loss", "train/lr", "perf/data_wait"):
            expected = [pytest.approx(pair) for pair in table[["step", key]].dropna().itertuples(False, None)]
            assert [(row["trainer/global_step"], row[key]) for row in rows if key in row] == expected
            assert [(event.step, event.value) for event in events.Scalars(key)] == expected
        assert len(list(folder.glob("wandb/offline-run-*"))) == 1
        assert [event.step for event in events.Images("val/pictures")] == [3, 7]
        sheets = [json.loads(path.read_text()) for path in folder.glob("wandb/offline-run-*/files/media/table/test/*")]
        assert [(sheet["columns"], len(sheet["data"])) for sheet in sheets] == [
            (["index", "image", "prediction", "target", "confidence"], 32)
        ]
        config = {item.key: item.value_json for update in of_kind(folder, "config") for item in update.update}
        assert json.loads(config["optimizer"])["lr"] == json.loads(config["scheduler"])["max_lr"] == 0.01
        models = [artifact for artifact in of_kind(folder, "artifact") if artifact.type == "model"]
        assert [[entry.path for entry in artifact.manifest.contents] for artifact in models] == [["best.ckpt"]]
        seen.append(
            (
                table.drop(columns=["perf/samples_per_second", "perf/data_wait"]),
                [sorted(row) for row in rows],
                (folder / "test_samples.png").read_bytes(),
            )
        )
    for table, keys, picture in seen[1:]:
        pd.testing.assert_frame_equal(table, seen[0][0], atol=1e-9)
        assert (keys, picture) == seen[0][1:]


def test_without_a_key_wandb_goes_offline_with_one_line_and_a_resumed_run_is_the_same_run(tmp_path):
    nobody = {"WANDB_MODE": None, "WANDB_API_KEY": None, "NETRC": str(tmp_path / "none")}
    nobody["WANDB_BASE_URL"] = "http://127.0.0.1:9"
    command = (*TOY, "logger=wandb", f"output_dir={tmp_path}/run", "resume=true")
    assert train(*command, FAULT="SIGTERM train 5 0", **nobody).wait().status == 143
    said = [
        line
        for line in train(*command, **nobody).succeeds().output.splitlines()
        if "wandb" in line.replace(str(tmp_path), "")
    ]
    assert len(said) == 1
    assert "wandb sync" in said[0]
    assert {run.resume for run in of_kind(tmp_path / "run", "run")} == {True}  # or an upload would start afresh
    assert len({run.run_id for run in of_kind(tmp_path / "run", "run")}) == 1
    steps = [row["trainer/global_step"] for row in history(tmp_path / "run") if "train/loss_step" in row]
    assert steps == list(range(12))


@pytest.mark.slow
def test_a_sweeps_trials_are_separate_runs_in_one_group(tmp_path):
    train("-m", *TOY, "logger=wandb", "seed=1,2", f"output_dir={tmp_path}/sweep").succeeds()
    runs = [of_kind(tmp_path / "sweep" / f"seed-{seed}", "run")[0] for seed in (1, 2)]
    assert runs[0].run_id != runs[1].run_id
    assert runs[0].run_group == runs[1].run_group != ""


def test_detections_become_box_overlays(tmp_path):
    from lockstep.loggers import WeightsAndBiases
    from lockstep_examples.models.faster_rcnn import FasterRCNN

    true = {"boxes": torch.tensor([[1.0, 2, 5, 7]]), "labels": torch.tensor([1])}
    outputs = {"image": [torch.rand(3, 8, 8)], "prediction": [true | {"scores": torch.tensor([0.5])}], "target": [true]}
    logger = WeightsAndBiases(tmp_path, offline=True)
    detector = FasterRCNN(["background", "cell"], [-1, 1], weights=None, backbone="resnet18")
    logger.log_samples("val", Image.new("RGB", (8, 8)), outputs, detector, 0)
    logger.finish(True)
    assert not list(tmp_path.glob("wandb/offline-run-*/files/**/*.table.json"))
    layers = [json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline-run-*/files/**/*.boxes2D.json")]
    assert len(layers) == 2
    for layer in layers:
        assert layer["box_data"][0]["position"] == {"minX": 1, "minY": 2, "maxX": 5, "maxY": 7}
        assert layer["class_labels"]["1"] == "cell"
    assert [layer["box_data"][0].get("scores") for layer in layers].count({"score": 0.5}) == 1


@pytest.mark.slow
def test_after_a_kill_offline_wandb_has_every_step_that_the_checkpoint_has(tmp_path):
    job = train(*TOY, "logger=wandb", f"output_dir={tmp_path}", FAULT="loop train 4 0")
    until((tmp_path / "checkpoints" / "last.ckpt").exists)
    job.signal_all(signal.SIGKILL).wait()
    assert [row["trainer/global_step"] for row in history(tmp_path) if "train/loss_step" in row] == [0, 1, 2, 3]
