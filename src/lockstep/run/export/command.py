"""`lockstep export`: its command line, which is checked before torch is imported."""

import argparse
import os
import re
from pathlib import Path

from lockstep import UsageError, extras, search_paths
from lockstep.config import command_line, lightning_spelling, settings, validation
from lockstep.config.overrides import key_of

HELP = """Write a model as a file or a folder that runs without Lockstep, and check that against the model.

  ckpt_path=FILE      a checkpoint that train.py wrote
  output=model.onnx   or model.pt2, for torch.export
  output=DIR          for experiment=lora: the adapters, as from_pretrained loads them
  merge=true          with output=DIR: the whole model, with the adapters merged in
  data.KEY=VALUE      other data to check it on, as for eval.py
  model.KEY=VALUE     a secret that the run did not store, or the new place of a base model
  trust=[PACKAGE]     packages whose code the checkpoint's config may call"""
KEYS = ("ckpt_path", "output", "merge", "trust", "data", "model")


def export(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "lockstep export", None, HELP, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    given = {key_of(each): each for each in parser.parse_args(arguments).overrides}
    for key in given:
        if key.split(".")[0] not in KEYS:
            raise UsageError(f"lockstep export has no option {key}. It takes {', '.join(KEYS)}.")
    output, description = _paths(given.pop("output", "").partition("=")[2])
    merge = given.pop("merge", "merge=false").partition("=")[2].lower()
    if merge not in ("true", "false") or (merge == "true" and description is not None):
        raise UsageError("merge is true or false, and goes with a folder: output=DIR merge=true.")
    if description is not None and output.suffix.lower() == ".onnx":
        extras.require("export", "onnx", "onnxscript", "onnxruntime", purpose="Export to ONNX")

    request = command_line.parse("eval", list(given.values()))
    own = settings.in_asked_folder(settings.resolve(request.compose()))
    validation.check(own)
    search_paths.make_code_importable(own["trust"])
    lightning_spelling.choose_for_checkpoint(own["ckpt_path"], own["trust"])
    from lockstep.run.export import from_checkpoint

    from_checkpoint.export(own, request, output, description, merge == "true")
    return 0


def _paths(given: str) -> tuple[Path, Path | None]:
    """Return the output, and the description that goes beside it if it is a file. Neither may exist."""
    output = Path(given).expanduser()
    extension = re.search(r"\.[a-z]\w*$", given.lower())  # my-model, smol-1.5 and model.v2/ have none
    if not given or (extension and extension[0] not in (".onnx", ".pt2")):
        raise UsageError(
            "Name what to write: output=model.onnx, output=model.pt2 for torch.export, or output=DIR/ for a folder."
        )
    description = output.with_name(f"{output.name}.json") if extension else None
    for path in (output, description):
        if path is not None and os.path.lexists(path):
            raise UsageError(f"{path} exists, and nothing was written. Remove it, or choose another output.")
    return output, description
