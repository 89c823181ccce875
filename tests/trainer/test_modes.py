"""A network that arrives in eval mode is switched to train mode if it is being trained, and only then."""

import copy
from unittest.mock import Mock

import pytest
import torch
from fitting import EveryBoundary
from harness import assert_same, on, stock_trainer
from programs import loader, model
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def network():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 3), nn.BatchNorm1d(3))


def distilled(student, teacher):
    def step(self, batch):
        with torch.no_grad():
            soft = teacher(self)(batch[0]).softmax(1)
        return F.cross_entropy(student(self)(batch[0]), soft)

    return step


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = network(), network()

    def forward(self, batch):
        return distilled(lambda self: self.first, lambda self: self.second)(self, batch)


def only_first(self):
    return torch.optim.SGD(self.pair.first.parameters(), 0.1)


def hold_a_norm(self):
    self.pair.first[0][1].eval()


def look_for_a_moment(self):
    was_training = self.pair.first.training
    self.pair.first.eval()
    self.pair.first.train(was_training)


BY_PARTS = distilled(lambda self: self.pair.first, lambda self: self.pair.second)
# The step, and further hooks. In each, `first` is trained and `second` is not.
PROGRAMS = {
    "a teacher without gradients": (BY_PARTS, {}),
    "both inside one network": (lambda self, batch: self.pair(batch), {}),
    "a second network that no step calls": (lambda self, batch: self.pair.first(batch[0]).sin().mean(), {}),
    "a perceptual loss that no optimizer has": (
        lambda self, batch: self.pair.second(F.pad(self.pair.first(batch[0]), (0, 1))).square().mean(),
        {"configure_optimizers": only_first},
    ),
    "calls that run no hook of the network": (
        distilled(lambda self: self.pair.first.forward, lambda self: self.pair.second.forward),
        {},
    ),
    "a reentrant checkpoint": (
        distilled(
            lambda self: lambda x: checkpoint(self.pair.first, x.clone().requires_grad_(), use_reentrant=True),
            lambda self: self.pair.second,
        ),
        {},
    ),
    "a hook that keeps a layer in eval mode": (BY_PARTS, {"on_train_start": hold_a_norm}),
    "a hook that evaluates for a moment": (BY_PARTS, {"on_train_start": look_for_a_moment}),
}


def fitted(make, name, prepare):
    step, hooks = PROGRAMS[name]
    torch.manual_seed(0)
    module = model({"training_step": lambda self, batch, _: step(self, batch), **hooks}, {"pair": Pair()})
    prepare(module)
    make().fit(module, loader())
    return module.state_dict()


ARRIVALS = {
    "the whole module": lambda module: module.eval(),
    "the pair": lambda module: module.pair.eval(),
    "each network": lambda module: (module.pair.first.eval(), module.pair.second.eval()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_result_is_that_of_modes_set_by_hand(name):
    wanted = fitted(stock_trainer, name, lambda module: module.pair.second.eval())
    assert wanted["pair.first.2.num_batches_tracked"] > 0 == wanted["pair.second.2.num_batches_tracked"]
    for layout, arrival in zip(("dp1", "dp2", "dp1"), ARRIVALS.values(), strict=True):
        assert_same(on(layout, lambda make, a=arrival: fitted(make, name, a))[0], wanted)


def test_a_teacher_is_in_eval_mode_in_every_hook_on_every_rank():
    def run(make):
        def note(self, *_):
            modes.extend(part.training for part in self.pair.second.modules())

        modes = []
        hooks = dict.fromkeys(("on_train_start", "on_train_batch_end", "on_train_epoch_end", "on_train_end"), note)
        module = model(
            {"training_step": lambda self, batch, _: BY_PARTS(self, batch), **hooks}, {"pair": Pair().eval()}
        )
        make().fit(module, loader())
        return set(modes), {part.training for part in module.pair.first.modules()}

    assert on("ddp2", run) == [({False}, {True})] * 2


def test_a_network_that_is_compiled_without_breaks_is_switched_too():
    def step(self, batch, _):
        return torch.compile(self.loaded, backend="eager", fullgraph=True)(batch[0]).sin().mean()

    module = model({"training_step": step}, {"loaded": network().eval()})
    on("dp1", lambda make: make(max_epochs=1).fit(module, loader(24)))
    assert module.loaded[2].num_batches_tracked == 2


def test_a_run_resumes_exactly_though_its_step_first_calls_the_network_without_gradients(tmp_path):
    step = distilled(lambda self: self.loaded, lambda self: self.loaded)
    unbroken = model({"training_step": lambda self, batch, _: step(self, batch)}, {"loaded": network().eval()})
    resumed, saver = copy.deepcopy(unbroken), EveryBoundary(tmp_path)
    on("dp1", lambda make: make(callbacks=[saver], enable_checkpointing=True).fit(unbroken, loader()))
    on("dp1", lambda make: make().fit(resumed, loader(), ckpt_path=saver.paths[1], weights_only=True))
    assert_same(resumed.state_dict(), unbroken.state_dict(), 0)


def test_a_module_in_train_mode_gets_the_calls_of_train_that_stock_lightning_makes():
    def calls(make):
        module = model({"training_step": lambda self, batch, _: self.fresh(batch[0]).mean()}, {"fresh": network()})
        module.train = Mock(wraps=module.train)
        make().fit(module, loader())
        return module.train.call_count

    assert on("dp1", calls) == [calls(stock_trainer)]


def test_a_modules_own_train_method_freezes_its_layers_from_the_first_step():
    class FrozenNorm(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[2].eval()
            return self

    hooks = {"training_step": lambda self, batch, _: self.fresh(batch[0]).mean()}
    module = model(hooks, {"fresh": FrozenNorm(*network())})
    on("dp1", lambda make: make().fit(module, loader()))
    assert module.fresh[0][1].num_batches_tracked > 0 == module.fresh[2].num_batches_tracked
