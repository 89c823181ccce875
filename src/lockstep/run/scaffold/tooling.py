"""The files that every project has: its scripts, its tests, and the settings of make, Docker and the linters."""

from lockstep.run.scaffold.example import small_enough
from lockstep.run.scaffold.requirements import requirement_files
from lockstep.run.scaffold.sources import Files, filled, shipped

COPIED = ("train.py", "eval.py", "entrypoint.sh", ".dockerignore", "scripts/train.sbatch")


def tooling_files(example: str, package: str) -> Files:
    image = package.replace("_", "-")
    return {
        **{name: shipped(name) for name in COPIED},
        ".gitignore": shipped(".gitignore") + "/wheels/\n",
        "LICENSE-lockstep": shipped("LICENSE"),
        "README.md": filled("README.md", package=package, example=example, image=image),
        "pyproject.toml": filled("pyproject.toml"),
        "Makefile": filled("Makefile", image=image),
        "Dockerfile": filled("Dockerfile"),
        "tests/test_experiments.py": filled("test_experiments.py", overrides=_overrides(example)),
        **requirement_files(),
    }


def _overrides(example: str) -> str:
    """Return the code of a dict from the example's name to its options for a test."""
    options = small_enough(example)
    if not options:
        return "{}"
    indented = [f"        {line}" for line in options]
    return "\n".join(["{", f'    "{example}": """', *indented, '    """,', "}"])
