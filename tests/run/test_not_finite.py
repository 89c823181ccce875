"""A run that meets NaN names the samples, keeps the batch and the weights, and says how to find the line."""

import inspect
import shlex

import pytest
import torch
from harness import assert_same, checkpoint, train
from mishaps import Logarithm, Named
from subjects import TOY, layout


@pytest.mark.parametrize(
    "name", ["single1", *(pytest.param(each, marks=pytest.mark.slow) for each in ("ddp2", "fsdp2"))]
)
def test_the_stop_keeps_the_evidence_and_its_command_finds_the_line(name, tmp_path):
    options = (*TOY, *layout(name), "model._target_=mishaps.Logarithm", "data._target_=mishaps.Named")
    options += ("trainer.log_every_n_steps=50", "data.shards=null", "scheduler=none")  # the stop comes some steps late
    job = train(*options, f"output_dir={tmp_path}/bad").wait()
    assert job.status == 3 and "Traceback" not in job.output, job.output
    assert "picture-5.png" in job.output

    kept = torch.load(tmp_path / "bad/not_finite.pt", weights_only=True)
    rows = kept["samples"]["index"]
    assert 5 in rows and kept["samples"]["file"] == [f"picture-{at}.png" for at in rows]
    assert_same(kept["batch"][1].float(), Named().load()["train"].y[rows], 0)
    step = int(job.output.partition("not finite at step ")[2].split()[0])
    train(*options, f"trainer.max_steps={step}", f"output_dir={tmp_path}/before").succeeds()
    before = checkpoint(tmp_path / "before")["state_dict"]
    assert_same(
        *({key: each[key] for key, _ in Logarithm().named_parameters()} for each in (kept["state_dict"], before))
    )

    command = shlex.split(job.output.partition("To find the line")[2].splitlines()[1])
    again = train(*command[2:]).wait()
    lines, first = inspect.getsourcelines(Logarithm)
    line = first + next(at for at, text in enumerate(lines) if ".log()" in text)
    assert again.status == 3 and f"mishaps.py:{line}." in again.output and f"step {step} " in again.output, again.output


def test_a_tables_samples_are_named_by_their_rows_in_the_file(tmp_path):
    (tmp_path / "table.csv").write_text("x,y\n" + "".join(f"{at * 7 % 40}.5,{at}.5\n" for at in range(40)))
    options = ("data=table", f"data.path={tmp_path}/table.csv", "data.target=y", "data.batch_size=8")
    job = train("experiment=regression", *options, "optimizer.lr=1e30", f"output_dir={tmp_path}/run").wait()
    kept = torch.load(tmp_path / "run/not_finite.pt", weights_only=True)
    rows = kept["samples"]["row of data, from 0"]
    assert f"row of data, from 0: {', '.join(map(str, rows))}\n" in job.output
    assert (
        kept["batch"][-1].flatten().argsort().tolist() == torch.tensor(rows).argsort().tolist()
    )  # y rises with the row
