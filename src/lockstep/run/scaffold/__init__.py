"""`lockstep new`: a project of the user's own, made of one example and the files in templates/."""

from lockstep.run.scaffold.command import new

__all__ = ["new"]
