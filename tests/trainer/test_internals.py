"""Fails by name when a release of Lightning, torch or torchmetrics changes something private that we rely on.

After an upgrade, read the changed methods beside ours, and then run this file as a script to store their new hashes.
"""

import ast
import hashlib
import inspect
import json
import re
import textwrap
from operator import attrgetter
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torchmetrics import MeanMetric

from lockstep import messages
from lockstep.trainer import internals, loops

HASHES = Path(__file__).with_name("lightning_methods.json")
PRIVATE = Path(__file__).with_name("private_names.txt")
SUBCLASSES = [loops.FitLoop, loops.EpochLoop, loops.Optimization, loops.EvaluationLoop, loops.PredictionLoop]
SUBCLASSES += [internals.LoggerConnector, internals.SignalConnector, internals.ScriptLauncher]
# Not overridden, but done again by code of ours: `Results`, and `Feed` for the modes of a CombinedLoader.
COPIED = """
    trainer.connectors.logger_connector.result._ResultCollection
    utilities.combined_loader._MaxSize utilities.combined_loader._MaxSizeCycle utilities.combined_loader._MinSize
    utilities.combined_loader._Sequential
"""
TRAINER = """
    _results _val_check_time_interval
    _logger_connector._callback_metrics _logger_connector._logged_metrics _logger_connector._progress_bar_metrics
    _logger_connector.epoch_end_reached _logger_connector.log_metrics _logger_connector.on_epoch_end
    _logger_connector.should_update_logs _logger_connector.update_train_epoch_metrics
    _signal_connector._original_handlers _signal_connector._get_current_signal_handlers
    strategy._checkpoint_io strategy._configure_launcher strategy._launcher
    fit_loop._can_stop_early fit_loop._combined_loader fit_loop._loaded_from_state_dict fit_loop.on_iteration_done
    fit_loop.epoch_loop._batches_that_stepped fit_loop.epoch_loop._num_ready_batches_reached
    fit_loop.epoch_loop._results fit_loop.epoch_loop._should_accumulate fit_loop.epoch_loop._skip_next_val
    test_loop._logged_outputs predict_loop._predictions
"""
METRIC = "_computed _defaults _forward_cache _update_count distributed_available_fn"


class WithHyperparameters(pl.LightningModule):
    def __init__(self, width=1):
        super().__init__()
        self.save_hyperparameters()


OWNERS = {
    "_wandb_init": lambda: pl.loggers.WandbLogger(offline=True),
    TRAINER: lambda: pl.Trainer(logger=False, accelerator="cpu"),
    METRIC: MeanMetric,
    "_device": pl.LightningModule,
    "_hparams _hparams_initial": WithHyperparameters,
    "_step_supports_amp_scaling": lambda: torch.optim.Adam(torch.nn.Linear(1, 1).parameters(), fused=True),
    "_amp_foreach_non_finite_check_and_unscale_ _foreach_norm": lambda: torch,
}


@pytest.mark.parametrize(("name", "owner"), [(name, make) for names, make in OWNERS.items() for name in names.split()])
def test_the_private_name_is_still_there(name, owner):
    path, _, last = name.rpartition(".")
    assert hasattr(attrgetter(path)(owner()) if path else owner(), last)


def body_hash(source):
    """Comments, docstrings and layout do not count."""
    tree = ast.parse(textwrap.dedent(source))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    # Without quotes and brackets, which Python's versions write back differently.
    return hashlib.sha256(ast.unparse(tree).translate(str.maketrans("", "", "'\"()")).encode()).hexdigest()[:12]


def methods():
    """Each method of our subclasses: its name, whether it calls the one that it overrides, and that one or None."""
    for kind in SUBCLASSES:
        theirs = next(base for base in kind.__mro__ if base.__module__.startswith("pytorch_lightning."))
        for base in kind.__mro__[: kind.__mro__.index(theirs)]:
            for name, member in vars(base).items():
                if inspect.isfunction(ours := getattr(member, "fget", member)):
                    wraps = f"super().{name}" in inspect.getsource(ours)
                    yield f"{theirs.__name__}.{name}", wraps, getattr(theirs, name, None)


def current_hashes():
    """A method that calls Lightning's follows its changes, and needs no hash."""
    found = {path: attrgetter(path)(pl) for path in COPIED.split()}
    found |= {name: theirs for name, wraps, theirs in methods() if theirs and not wraps}
    return {name: body_hash(inspect.getsource(found[name])) for name in sorted(found)}


def test_every_method_that_we_wrap_is_still_there():
    assert [name for name, wraps, theirs in methods() if wraps and theirs is None] == []


def test_no_method_of_lightnings_that_we_replace_or_copy_has_changed():
    assert current_hashes() == json.loads(HASHES.read_text())


def private_names():
    """The private attributes and modules that the core uses, and does not define."""
    used, defined = set(), set()
    for path in Path(internals.__file__).parents[1].rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add(node.id)
            elif isinstance(node, ast.Attribute):
                is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
                (defined if is_own else used).add(node.attr)
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith("lockstep"):
                used.update(f"{node.module}.{each.name}" for each in node.names)
    return sorted(name for name in used - defined if re.search(r"(^|\.)_[^_]", name))


def test_every_private_name_of_another_library_is_listed():
    assert private_names() == PRIVATE.read_text().split()


def test_the_hash_sees_a_change_of_code_but_not_of_comments():
    plain = body_hash("def f(x):\n    return x + 1")
    assert plain == body_hash('def f(x):\n    """Add."""\n    return x+1  # one')
    assert plain != body_hash("def f(x):\n    return x + 2")


@pytest.mark.parametrize(("release", "notices"), [(pl.__version__, 0), ("2.99.0", 1)])
def test_an_untested_release_gets_one_notice(release, notices, monkeypatch, capsys):
    monkeypatch.setattr(pl, "__version__", release)
    monkeypatch.setattr(messages, "_said", set())
    for _ in range(2):
        internals.note_untested_release()
    assert capsys.readouterr().err.count(f"and this is {release}") == notices


if __name__ == "__main__":
    HASHES.write_text(json.dumps(current_hashes(), indent=1) + "\n")
    PRIVATE.write_text("\n".join(private_names()) + "\n")
