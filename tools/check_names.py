"""Checks that code uses only the declared names of the layers below it. `make lint` runs this.

A name is declared if its module lists it in `__all__`. Within a layer, any name may be used.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

# The first prefix that fits a module's name gives its layer.
LAYERS = {
    "lockstep.run": "project",
    "lockstep.config": "project",
    "lockstep.run_folder": "project",
    "lockstep": "library",
    "lockstep_data": "readers",
    "lockstep_examples": "examples",
}


def layer_of(name: str) -> str | None:
    return next((layer for prefix, layer in LAYERS.items() if f"{name}.".startswith(f"{prefix}.")), None)


def read_modules(source: Path) -> dict[str, Path]:
    modules = {}
    for file in sorted(source.rglob("*.py")):
        name = ".".join(file.relative_to(source).with_suffix("").parts)
        modules[name.removesuffix(".__init__")] = file
    return modules


def declared_in(tree: ast.Module) -> list[str]:
    for node in tree.body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    return []


def names_used(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Yield the line and the full name of each import, and of each attribute that is reached through one."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield node.lineno, f"{node.module}.{alias.name}"
        elif isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                imported[alias.asname or package] = alias.name if alias.asname else package
                yield node.lineno, alias.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in imported and all(part.isidentifier() for part in rest.split(".")):
                yield node.lineno, f"{imported[first]}.{rest}"


def is_declared(name: str, declared: dict[str, list[str]]) -> bool:
    """Whether `name` is a module that declares any names, or one of those names, or an attribute of one."""
    if name in declared:
        return bool(declared[name])
    module, _, attribute = name.rpartition(".")
    while module and module not in declared:
        module, _, attribute = module.rpartition(".")
    return attribute in declared.get(module, [])


def problems(source: Path) -> list[str]:
    files = read_modules(source)
    trees = {module: ast.parse(file.read_text(encoding="utf-8")) for module, file in files.items()}
    declared = {module: declared_in(tree) for module, tree in trees.items()}
    found = []
    for module, tree in trees.items():
        for line, name in sorted(set(names_used(tree))):
            crosses_layers = layer_of(name) not in (None, layer_of(module))
            if layer_of(module) and crosses_layers and not is_declared(name, declared):
                found.append(f"{files[module]}:{line}: {name} is not declared. Use a name from a module's __all__.")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path("src"))) or None)
