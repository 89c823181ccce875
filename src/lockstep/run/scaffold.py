"""`lockstep new`: a project of the user's own, made from the files that Lockstep itself runs on."""

import argparse
import ast
import importlib.metadata
import importlib.util
import json
import keyword
import re
import shlex
import sys
import unicodedata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import yaml

from lockstep.messages import UsageError, notice
from lockstep.search_paths import SHIPPED

Files = dict[str, str]  # content by path in the project

DISTRIBUTION = "lockstep-lightning"
EXAMPLES = "lockstep_examples"
_SOURCE = Path(__file__).resolve().parents[2]
_TEMPLATE = Path(__file__).with_name("template")
_MAKE_TARGETS = ("help", "setup", ".venv/installed", ".venv/runnable", "train", "test", "lint", "format")
_TOOLS = ("mypy", "pytest", "pytest-xdist", "ruff")
_LINE_LENGTH = 120
_COPIED = ("train.py", "eval.py", "entrypoint.sh", ".dockerignore", "scripts/train.sbatch")
_EXTRAS_HEADING = "# The extras of pyproject.toml\n"
_EXTRAS_REMARK = "# For searches, submitit, ONNX, Excel, timm, transformers and `import lightning`. Uncomment any."
_TINY_DETECTOR = (
    "model.weights=null model.backbone=resnet18 model.min_size=64 model.max_size=64",
    "model.options.box_batch_size_per_image=8 model.options.rpn_post_nms_top_n_test=8",
    "data.train_size=5 data.val_size=3 data.test_size=0 data.batch_size=3 data.shards=2",
)
# For a project's test, by example: lines of options that make a large model quick enough.
_SMALL_ENOUGH = {
    "faster_rcnn": _TINY_DETECTOR,
    "faster_rcnn_small": _TINY_DETECTOR,
    "lora": ("model.max_new_tokens=2 model.targets=[v_proj] data.batch_size=3",),
}


def new(arguments: list[str]) -> int:
    examples = sorted(path.stem for path in SHIPPED.glob("configs/experiment/*.yaml"))
    parser = argparse.ArgumentParser("lockstep new", description="Start a project of your own from an example.")
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder; the package is named after it")
    parser.add_argument("--example", default="classifier", choices=examples, help="default: %(default)s")
    given = parser.parse_args(arguments)
    folder = Path(given.folder).expanduser().resolve()
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} exists and is not an empty folder. Nothing was written. Name a new folder.")
        package = _package_name(folder.name)
        for name, content in (_example(given.example, package) | _tooling(given.example, package)).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot make a project in {folder}: {error}. Name a folder that you can write to.") from error
    print(
        f"Made {folder}, with the {given.example} example as src/{package}. Next:\n\n"
        f"  cd {shlex.quote(str(folder))}\n  python train.py\n\n"
        "`make setup` gives the project an environment of its own, and `make help` lists the other commands."
    )
    return 0


def _package_name(folder: str) -> str:
    """Importable, valid in a `_target_`, and neither hiding another module nor hidden by one."""
    plain = unicodedata.normalize("NFKD", folder).encode("ascii", "ignore").decode().lower()
    name = re.sub(r"[^a-z0-9]+", "_", plain)[:32].strip("_") or "project"
    if name[0].isdigit():
        name = f"project_{name}"
    taken = {*keyword.kwlist, *sys.stdlib_module_names, *_TOOLS, "train", "eval", "configs", "src", "tests"}
    return f"{name}_project" if name in taken or importlib.util.find_spec(name) else name


def _example(example: str, package: str) -> Files:
    """The experiment, its model and data, and the modules that they name. Other configs stay with the core."""
    experiment = _shipped(f"configs/experiment/{example}.yaml")
    chosen = {"experiment": example} | dict(re.findall(r"override /(model|data): (\w+)", experiment))
    files = {"configs/train.yaml": _shipped("configs/train.yaml"), f"configs/experiment/{example}.yaml": experiment}
    for group, name in chosen.items():
        files["configs/train.yaml"] = _replace(
            rf"^  - {group}: \w+", f"  - {group}: {name}", files["configs/train.yaml"]
        )
        files |= _configs(group, name)
    for target in re.findall(rf"_target_: ({EXAMPLES}[\w.]+)", "\n".join(files.values())):
        _add_module(target, files)
    return {name.replace(EXAMPLES, package): _renamed(content, package) for name, content in files.items()}


def _renamed(text: str, package: str) -> str:
    """An import that the new name makes too long is wrapped as ruff would, so that `make lint` passes."""

    def wrapped(found: re.Match[str]) -> str:
        names = "".join(f"    {name},\n" for name in found[2].split(", "))
        return f"{found[1]}(\n{names})" if len(found[0]) > _LINE_LENGTH else found[0]

    return re.sub(r"^(from \S+ import )([\w, ]+)$", wrapped, text.replace(EXAMPLES, package), flags=re.M)


def _configs(group: str, name: str) -> Files:
    """A config, and those of its group that it builds on."""
    path = f"configs/{group}/{name}.yaml"
    files = {path: _shipped(path)}
    for base in yaml.safe_load(files[path]).get("defaults", ()):
        if isinstance(base, str) and base != "_self_":
            files |= _configs(group, base)
    return files


def _add_module(dotted: str, files: Files) -> None:
    """Add each module on the way to a name, and all that they import. Read, since importing would load torch."""
    parts = dotted.split(".")
    stems = ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]
    for path in (stem + ending for stem in stems for ending in ("/__init__.py", ".py")):
        if parts[0] != EXAMPLES or f"src/{path}" in files or not (_SOURCE / path).is_file():
            continue
        files[f"src/{path}"] = (_SOURCE / path).read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(files[f"src/{path}"])):
            if isinstance(node, ast.Import | ast.ImportFrom):
                home = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    _add_module(home + alias.name, files)


def _tooling(example: str, package: str) -> Files:
    tables = re.split(r"^(?=\[)", _shipped("pyproject.toml"), flags=re.M)
    tiny = "".join(f"        {line}\n" for line in _SMALL_ENOUGH.get(example, ()))
    values = {
        "PACKAGE": package,
        "IMAGE": package.replace("_", "-"),
        "EXAMPLE": example,
        "TOOLS": "\n\n".join(table.strip() for table in tables if table.startswith(("[tool.ruff", "[tool.mypy"))),
        "OVERRIDES": f'{{\n    "{example}": """\n{tiny}    """,\n}}' if tiny else "{}",
    }

    def template(name: str) -> str:
        text = (_TEMPLATE / f"{name}.in").read_text(encoding="utf-8")
        return re.sub(r"@([A-Z]+)@", lambda found: values[found[1]], text)

    tools = [line for line in _shipped("requirements-dev.txt").splitlines() if line.partition("==")[0] in _TOOLS]
    pins = [line for line in _shipped("requirements.txt").splitlines() if not line.startswith(("#", "-e "))]
    extras = [f"# {line}" for line in _shipped("requirements-dev.txt").partition(_EXTRAS_HEADING)[2].split()]
    requirements = ["# The versions that Lockstep was tested with.", *pins, _EXTRAS_REMARK, *extras, _requirement(), ""]
    return {name: _shipped(name) for name in _COPIED} | {
        ".gitignore": _shipped(".gitignore") + "/wheels/\n",
        "LICENSE-lockstep": _shipped("LICENSE"),
        "README.md": template("README.md"),
        "pyproject.toml": template("pyproject.toml"),
        "tests/test_experiments.py": template("test_experiments.py"),
        "Makefile": _makefile(template("Makefile")),
        "Dockerfile": _replace(
            r"^RUN pip install -r requirements.txt\n", template("Dockerfile"), _shipped("Dockerfile")
        ),
        "requirements.txt": "\n".join(requirements),
        "requirements-dev.txt": "\n".join(["-r requirements.txt", *tools, ""]),
    }


def _makefile(more_rules: str) -> str:
    kept = []
    for paragraph in _shipped("Makefile").strip().split("\n\n"):
        rule = re.search(r"^([\w./-]+):(?!=)", paragraph, re.M)
        if not rule or rule[1] in (".PHONY", *_MAKE_TARGETS):
            kept.append(paragraph)
    text = "\n\n".join([*kept, more_rules])
    text = _replace(r"^\t.*lint-imports.*\n", "", text).replace(", the direction of imports,", "")  # the core's layers
    return _replace(r"^\.PHONY:.*", " ".join([".PHONY:", *re.findall(r"^([\w-]+):.*## ", text, re.M)]), text)


def _requirement() -> str:
    """Where this copy was installed from (PEP 610). Never the bare name, which anyone could take on PyPI."""
    installed = next(iter(importlib.metadata.distributions(name=DISTRIBUTION)), None)
    record = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    if "url" not in record:
        raise UsageError(
            "This Lockstep does not record where it was installed from, so a project could not depend on it. "
            "Install it with `pip install SOURCE`, where SOURCE is the path of a clone or a wheel, or a git URL."
        )
    parts = urlsplit(record["url"])
    # A token can pose as a password, a user name or a query. Only ssh needs the user's name.
    user = f"{parts.username}@" if parts.scheme == "ssh" and parts.username else ""
    url = f"{parts.scheme}://{user}{parts.netloc.rpartition('@')[2]}{parts.path}"
    if parts.scheme == "file" and not Path(url2pathname(parts.path)).exists():
        notice(f"Lockstep was installed from {url}, which is gone. Correct the last line of requirements.txt.")
    if vcs := record.get("vcs_info"):
        # pip 23 refuses `NAME @ git+file:///PATH` for its lack of a host.
        url = f"{vcs['vcs']}+{url.replace('file:///', 'file://localhost/')}@{vcs['commit_id']}"
    if "subdirectory" in record:
        url += f"#subdirectory={record['subdirectory']}"
    return f"{DISTRIBUTION} @ {url}"


def _shipped(name: str) -> str:
    return (SHIPPED / name).read_text(encoding="utf-8")


def _replace(pattern: str, new: str, text: str) -> str:
    """Fails if a shipped file has changed so that the pattern no longer fits it."""
    changed, count = re.subn(pattern, lambda _: new, text, flags=re.M)
    if count != 1:
        raise RuntimeError(f"Expected one line like {pattern!r} in a shipped file, and found {count}.")
    return changed
