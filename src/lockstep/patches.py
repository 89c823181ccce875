"""The one way in which Lockstep replaces something in torch or Lightning, and the list of all that it replaces.

A patch is the last resort, for where a library offers no hook. A test compares this list with the files that call
`patch`, and another looks through the libraries for anything of ours that a run has left there.

Undone when the run ends, also after an error:

    callbacks/training_data.py            `Trainer.current_epoch` and `global_step` are 0 while the data is sketched
    distributed/debugger.py               `sys.breakpointhook`, and the batch's state while a rank is at a breakpoint
    distributed/fsdp/dtensor_patches.py   DTensor's reads, draws, pickling and collectives, under fsdp
    distributed/one_rank.py               `DistributedSampler`'s rank and `new_group`. It also sets the default group.
    loggers/guard.py                      each logger's methods, so that a failure does not end the run
    sharding/compile/compiling.py         two parts of Dynamo, from the run's first compilation on
    sharding/draws/rnn_dropout.py         the RNN functions in `torch._VF`, on a GPU
    sharding/interceptors.py              the calls that take a sharded tensor without asking `__torch_function__`
    sharding/strides.py                   the logger of fake tensors is silent for one call
    trainer/fsdp/dtensor_errors.py        the profiler's `profile`, which Lightning puts around every hook
    trainer/hooks.py                      a profiler that does nothing, and callbacks' hooks that are empty
    trainer/internals.py                  the profiler's `describe`, and the precision plugin's `clip_grad_by_value`
    trainer/loops/prediction.py           a prediction writer's `on_predict_batch_end`
    trainer/metrics.py                    torchmetrics' `Metric.sync`, since every rank sees whole batches
    trainer/modes.py                      `nn.Module.eval` and `train` are watched, if a network arrived in eval mode
    trainer/one_program/collectives.py    `Trainer.global_rank`
    trainer/one_program/hook_sync.py      the module's `on_train_batch_start`
    trainer/step/runner.py                the precision plugin's `backward`

These have to hold outside a run, since a script under ddp would otherwise compute something else than on one device.
They do not arise under dp or on one device, and change nothing for a Trainer with another strategy:

    trainer/one_program/collectives.py    `Trainer.world_size`, while a `DDPStrategy` exists, as before `fit`
    trainer/one_program/origins.py        `dist.get_world_size` is watched between a script's runs, and after its last
    distributed/debugger.py               `sys.breakpointhook`, for as long as a script's ranks are joined
"""

from contextlib import ExitStack


def patch(owner: object, name: str, value: object, undo: ExitStack) -> None:
    """Set `owner.name` to `value` until `undo` is closed. `owner` is a module, a class or an instance."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)
