"""`lockstep export`: its command line, which is checked before torch is imported."""

import argparse
from pathlib import Path

from lockstep import extras, search_paths
from lockstep.config import options, probe, settings
from lockstep.messages import UsageError

HELP = """Write a model as a file that runs without Lockstep, and check that file against the model.

  ckpt_path=FILE      a checkpoint that train.py wrote
  output=model.onnx   or model.pt2, for torch.export
  data.KEY=VALUE      other data to check it on, as for eval.py
  model.KEY=VALUE     a secret that the model needs, and that the run did not store
  trust=[PACKAGE]     packages whose code the checkpoint's config may call"""


def export(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "lockstep export", None, HELP, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    given = {options.key_of(each): each for each in parser.parse_args(arguments).overrides}
    if unknown := [key for key in given if key.split(".")[0] not in ("ckpt_path", "output", "trust", "data", "model")]:
        raise UsageError(f"lockstep export has no option {unknown[0]}. It takes ckpt_path, output, data and trust.")
    output = Path(given.pop("output", "").partition("=")[2]).expanduser()
    if output.suffix.lower() not in (".onnx", ".pt2"):
        raise UsageError("Name the file to write: output=model.onnx, or output=model.pt2 for torch.export.")
    description = output.with_name(f"{output.name}.json")
    if taken := [path for path in (output, description) if path.exists()]:
        raise UsageError(f"{taken[0]} exists, and nothing was written. Remove it, or choose another output.")
    if output.suffix.lower() == ".onnx":
        extras.require("export", "onnx", "onnxscript", "onnxruntime", purpose="Export to ONNX")

    request = options.parse("eval", list(given.values()))
    own = settings.resolve(request.compose())
    search_paths.make_code_importable(own["trust"])
    probe.choose_for_checkpoint(own["ckpt_path"], own["trust"])
    from lockstep.run import exporting

    exporting.export(own, request, output, description)
    return 0
