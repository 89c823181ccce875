"""Follows docs/add-your-own-model.md as it is written, in an empty folder."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

GUIDE = (Path(__file__).parents[1] / "docs" / "add-your-own-model.md").read_text()


@pytest.mark.slow
def test_the_guides_model_learns_predicts_and_agrees_across_strategies(tmp_path):
    files = re.findall(r"as `([^`]+)`[^\n]*\n\n```\w+\n(.*?)```", GUIDE, re.S)
    assert [Path(name).suffix for name, _ in files] == [".py", ".yaml"]
    for name, content in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)

    script = "".join(re.findall(r"```bash\n(.*?)```", GUIDE, re.S))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=environment, text=True)

    assert "OK: every layout computes what one device does." in printed
    trained, again = (json.loads((tmp_path / "outputs" / name / "metrics.json").read_text()) for name in ("a", "b"))
    assert again["test/accuracy"] == trained["test/accuracy"] > 0.95
    with (tmp_path / "outputs" / "b" / "predictions.csv").open() as file:
        assert len(list(csv.DictReader(file))) == trained["test/samples"] == 300
