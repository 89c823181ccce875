"""A project's copy of an example: its configs, and the modules that they need.

The modules are read and never imported, since importing them would load torch.
"""

import ast
import re
from pathlib import Path

import yaml

from lockstep.run.scaffold.sources import Files, filled, shipped
from lockstep.search_paths import SHIPPED

EXAMPLES = "lockstep_examples"
LINE_LENGTH = 120  # as in templates/pyproject.toml.in

_SOURCE = Path(__file__).resolve().parents[3]  # the folder that holds the packages
_TARGET = re.compile(rf"(?<=_target_: ){EXAMPLES}[\w.]+")
_ONE_LINE_IMPORT = re.compile(r"^(from \S+ import )([\w, ]+)$", re.MULTILINE)


def example_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("configs/experiment/*.yaml"))


def small_enough(example: str) -> list[str]:
    """Return the lines of options that make an example quick enough for a test. Most need none."""
    options = yaml.safe_load((_SOURCE / EXAMPLES / "small_enough.yaml").read_text(encoding="utf-8"))
    return options.get(example, [])


def example_files(example: str, package: str) -> Files:
    """Return the experiment, its model and data, and their code as `package`. Other configs stay with Lockstep."""
    files = {}
    modules: Files = {}
    for path, text in _configs_of(example).items():
        files[path] = _TARGET.sub(lambda target: _defining_path(target[0]), text)
        for target in _TARGET.findall(files[path]):
            _add_module(target, modules)
    files |= modules
    return {path.replace(EXAMPLES, package): _renamed(text, package) for path, text in files.items()}


def _configs_of(example: str) -> Files:
    experiment = _config_with_bases("experiment", example)
    chosen: dict[str, str] = {}
    for entry in _defaults(shipped(f"configs/experiment/{example}.yaml")):
        if isinstance(entry, dict):
            chosen |= entry
    model = chosen["override /model"]
    data = chosen["override /data"]
    return {
        "configs/train.yaml": filled("train.yaml", experiment=example, model=model, data=data),
        **experiment,
        **_config_with_bases("model", model),
        **_config_with_bases("data", data),
    }


def _config_with_bases(group: str, name: str) -> Files:
    """Return a config, and those of its group that it builds on."""
    path = f"configs/{group}/{name}.yaml"
    files = {path: shipped(path)}
    for entry in _defaults(files[path]):
        if isinstance(entry, str) and entry != "_self_":
            files |= _config_with_bases(group, entry)
    return files


def _defaults(config: str) -> list[str | dict[str, str]]:
    return yaml.safe_load(config).get("defaults", [])


def _defining_path(target: str) -> str:
    """Return the dotted path under which `target` is defined, if it names what a package's __init__.py imports.

    A project's __init__.py files are empty, so that it gets none of the other examples' modules.
    """
    package, _, name = target.rpartition(".")
    init = _SOURCE.joinpath(*package.split("."), "__init__.py")
    if init.is_file():
        for imported in _imported_names(init.read_text(encoding="utf-8")):
            if imported.endswith(f".{name}"):
                return imported
    return target


def _add_module(dotted: str, files: Files) -> None:
    """Add the example's module that a dotted name leads to, its packages, and all that it imports."""
    parts = dotted.split(".")
    if parts[0] != EXAMPLES:
        return
    for length in range(1, len(parts) + 1):
        stem = "/".join(parts[:length])
        module = _SOURCE / f"{stem}.py"
        if (_SOURCE / stem / "__init__.py").is_file():
            files[f"src/{stem}/__init__.py"] = ""
        elif module.is_file() and f"src/{stem}.py" not in files:
            code = module.read_text(encoding="utf-8")
            files[f"src/{stem}.py"] = code
            for imported in _imported_names(code):
                _add_module(imported, files)


def _imported_names(code: str) -> list[str]:
    """Return the dotted name of everything that the code imports, also inside functions."""
    names = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def _renamed(text: str, package: str) -> str:
    return _ONE_LINE_IMPORT.sub(_wrapped_if_long, text.replace(EXAMPLES, package))


def _wrapped_if_long(statement: re.Match[str]) -> str:
    """Wrap an import that the package's name has made too long as ruff would, so that `make lint` passes."""
    if len(statement[0]) <= LINE_LENGTH:
        return statement[0]
    start, names = statement.groups()
    lines = "".join(f"    {name},\n" for name in names.split(", "))
    return f"{start}(\n{lines})"
