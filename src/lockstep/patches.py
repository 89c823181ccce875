"""The one way in which Lockstep replaces something in torch or Lightning. Each patch is undone after the run."""

from contextlib import ExitStack


def patch(owner: object, name: str, value: object, undo: ExitStack) -> None:
    """Set `owner.name` to `value` until `undo` is closed. `owner` is a module or a class of another library."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)
