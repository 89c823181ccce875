"""Evaluate a checkpoint and write its predictions. `python eval.py --help` lists the options."""

from lockstep.run.cli import evaluate

if __name__ == "__main__":
    raise SystemExit(evaluate())
