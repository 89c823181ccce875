"""Train a model, then test its best checkpoint. `python train.py --help` lists the options.

`stages` is the whole run, and yours to change: see "Add a stage" in Lockstep's docs/extending.md.
The command calls it on every rank, in every trial of a sweep, and again from the top when a run resumes.
"""

from typing import TYPE_CHECKING

from lockstep.run import cli

if TYPE_CHECKING:  # importing torch here would make --help wait for it
    from lockstep.run.training import Training


def stages(run: "Training") -> None:
    # Each of these is built from its section of the config, which is `run.config`.
    data = run.load_data()
    model = run.build_model()  # with arguments from the data, such as its classes
    if not run.is_resuming:
        run.load_starting_weights(model)  # from ckpt_path, or the model's pretrained ones
    callbacks = run.build_callbacks()
    loggers = run.build_loggers()
    trainer = run.build_trainer(callbacks, loggers)

    # Lightning's `trainer.fit`, which can resume. Afterwards the model has the weights of its best checkpoint.
    run.fit(trainer, model, data)
    run.test(trainer, model, data)


if __name__ == "__main__":
    raise SystemExit(cli.train(stages=stages))
