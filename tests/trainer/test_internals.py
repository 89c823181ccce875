"""Fails by name when a release of Lightning, torch or torchmetrics moves a private name that we rely on."""

from operator import attrgetter

import pytest
import pytorch_lightning as pl
import torch
from torchmetrics import MeanMetric, MetricCollection

TRAINER = """
    _results _val_check_time_interval _accelerator_connector._layer_sync
    _logger_connector._callback_metrics _logger_connector.epoch_end_reached _logger_connector.log_metrics
    _logger_connector.on_batch_start _logger_connector.on_epoch_end
    _logger_connector._logged_metrics _logger_connector._progress_bar_metrics
    _logger_connector.should_update_logs _logger_connector.update_eval_step_metrics
    _logger_connector.update_train_step_metrics _logger_connector.update_train_epoch_metrics
    _signal_connector._original_handlers _signal_connector._get_current_signal_handlers
    _signal_connector.register_signal_handlers strategy._checkpoint_io strategy._configure_launcher strategy._launcher
    fit_loop._can_stop_early fit_loop._combined_loader fit_loop._loaded_from_state_dict
    fit_loop._warn_if_modules_in_eval_mode fit_loop.on_advance_start fit_loop.on_advance_end fit_loop.on_iteration_done
    fit_loop.epoch_loop._batches_that_stepped fit_loop.epoch_loop._num_ready_batches_reached
    fit_loop.epoch_loop._results fit_loop.epoch_loop._should_accumulate fit_loop.epoch_loop._should_check_val_fx
    fit_loop.epoch_loop._skip_next_val fit_loop.epoch_loop.advance fit_loop.epoch_loop.on_advance_end
    fit_loop.epoch_loop.automatic_optimization._make_step_fn fit_loop.epoch_loop.automatic_optimization._optimizer_step
    fit_loop.epoch_loop.automatic_optimization._make_backward_fn
    fit_loop.epoch_loop.automatic_optimization._make_zero_grad_fn
    test_loop._build_kwargs test_loop._build_step_args_from_hook_kwargs test_loop._evaluation_step test_loop._has_run
    test_loop._logged_outputs test_loop._on_evaluation_epoch_end test_loop._seen_batches_per_dataloader
    predict_loop._predict_step predict_loop._predictions predict_loop._return_predictions
"""
METRIC = "_computed _copy_state_dict _defaults _forward_cache _reductions _update_count distributed_available_fn"


class WithHyperparameters(pl.LightningModule):
    def __init__(self, width=1):
        super().__init__()
        self.save_hyperparameters()


OWNERS = {
    "_wandb_init": lambda: pl.loggers.WandbLogger(offline=True),
    TRAINER: lambda: pl.Trainer(logger=False, accelerator="cpu"),
    METRIC: MeanMetric,
    "_enable_compute_groups _groups_checked": lambda: MetricCollection([MeanMetric()]),
    "_compiled_call_impl _current_fx_name _device _non_persistent_buffers_set": pl.LightningModule,
    "_param_requires_grad_state _hparams _hparams_initial": WithHyperparameters,
    "_step_supports_amp_scaling": lambda: torch.optim.Adam(torch.nn.Linear(1, 1).parameters(), fused=True),
    "_foreach_norm _C._storage_Use_Count _dynamo.convert_frame.compile_lock": lambda: torch,
}


@pytest.mark.parametrize(("name", "owner"), [(name, make) for names, make in OWNERS.items() for name in names.split()])
def test_the_private_name_is_still_there(name, owner):
    path, _, last = name.rpartition(".")
    assert hasattr(attrgetter(path)(owner()) if path else owner(), last)
