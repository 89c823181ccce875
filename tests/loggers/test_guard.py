import pandas as pd
from harness import metrics, train
from subjects import TOY, layout


def server(folder):
    return "+logger.server._target_=mishaps.Server", f"+logger.server.folder={folder}", f"output_dir={folder}"


def calls(folder):
    return [tuple(map(int, line.split())) for line in (folder / "calls").read_text().splitlines()]


def test_a_logger_that_fails_gets_one_warning_and_the_run_finishes(tmp_path):
    output = train(*TOY, *layout("ddp2"), *server(tmp_path), "+logger.server.down_from=2").succeeds().output
    assert output.count("Server failed (ConnectionError: the server is down)") == 1
    assert [step for step, _ in calls(tmp_path)] == [0, 1, 2, 3, 3]  # it is left alone after three failures
    assert pd.read_csv(tmp_path / "metrics.csv")["train/loss_step"].count() == 12
    assert metrics(tmp_path)["test/samples"] == 9


def test_after_a_stop_signal_the_checkpoint_comes_first_and_the_logger_still_gets_the_step(tmp_path):
    assert train(*TOY, *server(tmp_path), FAULT="SIGTERM train 1 0").wait().status == 143
    assert calls(tmp_path) == [(0, 0), (1, 2)]
