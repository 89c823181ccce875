"""Evaluate a checkpoint and write its predictions. `python eval.py --help` lists the options.

`stages` is the whole run, and yours to change. The command calls it on every rank.
"""

from typing import TYPE_CHECKING

from lockstep.run import cli

if TYPE_CHECKING:  # importing torch here would make --help wait for it
    from lockstep.run.evaluation import Evaluation


def stages(run: "Evaluation") -> None:
    # The data and the model are built from the config that the checkpoint holds.
    data = run.load_data()
    model = run.load_model()
    callbacks = run.build_callbacks()
    loggers = run.build_loggers()
    trainer = run.build_trainer(callbacks, loggers)

    # Each puts its values into `run.results`, which becomes metrics.json. A second test needs a `name="..."`.
    run.validate(trainer, model, data)
    run.test(trainer, model, data)

    run.predict(trainer, model, data)


if __name__ == "__main__":
    raise SystemExit(cli.evaluate(stages=stages))
