"""Train a model, then test its best checkpoint. `python train.py --help` lists the options."""

from lockstep.run.cli import train

if __name__ == "__main__":
    raise SystemExit(train())
