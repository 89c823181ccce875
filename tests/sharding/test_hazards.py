"""Code that could slip past a sharded tensor, or part the ranks. Each ends right, or in an error with its line."""

import copy
import pickle
import re
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torchmetrics as tm
from harness import assert_same, on, stock_trainer
from programs import Base, loader, model, trained, validated
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import register_multi_grad_hook
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import tv_tensors
from torchvision.transforms import v2

import lockstep
from lockstep.distributed import group
from lockstep.trainer.one_program import drift

RIGHT = {}
NAMED = {}


def right(program):
    RIGHT[program.__name__] = program


def named(*words):
    return lambda program: NAMED.setdefault(program.__name__, (program, words))


def with_logits(change, **options):
    return lambda make: trained(make, lambda self, batch: F.cross_entropy(change(self(batch[0])), batch[2]), **options)


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def written_through_views(logits):
    logits[:, 1].mul_(2)
    logits[0].add_(1)
    logits.mul_(0.5)
    return Normalise.apply(logits)


def hooked_twice_after_a_use(logits):
    earlier = logits.square().mean(1, True)
    logits.register_hook(lambda gradient: gradient / gradient.norm())
    logits.register_hook(lambda gradient: gradient.roll(1, 0))
    logits.register_hook(torch.neg).remove()
    return logits * earlier


def centred(x):
    return x - x.mean(0)


def zeroed_column(x):
    x[:, 0] = 0.0
    return x


RIGHT |= {
    "a custom Function after writes through views": with_logits(written_through_views),
    "a custom Function that writes": with_logits(lambda x: DoubleInPlace.apply(x)),
    "hooks on an activation": with_logits(hooked_twice_after_a_use),
    "a trace": with_logits(lambda x: torch.jit.trace(centred, torch.ones(2, 3))(x)),
    "a compiled function": with_logits(lambda x: torch.compile(centred, backend="aot_eager")(x)),
    "a reentrant checkpoint": with_logits(lambda x: checkpoint(centred, x, use_reentrant=True)),
    "torchvision's own tensors": with_logits(lambda x: v2.functional.hflip(tv_tensors.Mask(x[:, None]))[:, 0]),
    "vmap": with_logits(lambda x: torch.vmap(torch.sin)(x)),
    "a write through NumPy": with_logits(lambda x: x * (lambda y: (y.numpy().__imul__(2), y)[1])(x.detach() + 1)),
}


def with_penalty(penalty):
    def step(self, batch):
        logits = self(batch[0])
        return F.cross_entropy(logits, batch[2]) + penalty(self, batch[0], logits, batch[2]).square().mean()

    return lambda make: trained(make, step)


def conditioned(self, labels):
    """A function of the logits that also uses weights, and a tensor of the batch that is no argument."""
    return lambda logits: centred(logits.tanh() * self.words(labels)[:, :3])


def along_the_weights(self, x, *_):
    weights = dict(self.net.named_parameters())
    return torch.func.jvp(lambda each: torch.func.functional_call(self.net, each, x), (weights,), (weights,))[1]


def with_dual_tensors(self, x, logits, labels):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(conditioned(self, labels)(forward_ad.make_dual(logits, x[:, :3]))).tangent


TRANSFORMS = {
    "jvp": lambda self, x, z, y: torch.func.jvp(conditioned(self, y), (z,), (x[:, :3],))[1],
    "jvp along the weights": along_the_weights,
    "jvp of per_shard": lambda self, x, *_: torch.func.jvp(lockstep.per_shard(self.net), (x,), (x,))[1],
    "jacrev": lambda self, x, z, y: torch.func.jacrev(conditioned(self, y))(z),
    "vmap over weights": lambda self, x, z, y: torch.vmap(partial(F.linear, z))(self.words.weight.view(9, 3, 3)),
    "forward-mode AD": with_dual_tensors,
    "a vectorised Jacobian": lambda self, x, *_: torch.autograd.functional.jacobian(self, x, True, vectorize=True),
    "a trace on the batch": lambda self, x, *_: torch.jit.trace(self.net, x)(x + 1),
}
RIGHT |= {name: with_penalty(penalty) for name, penalty in TRANSFORMS.items()}


@named("traced", "gather_rows")
def make_fx_on_the_batch(make):
    return with_penalty(lambda self, x, *_: torch.func.linearize(lambda each: each.sin(), x)[1](x))(make)


@named("register_hook")
def a_hook_on_a_node(make):
    return with_logits(lambda x: x.grad_fn.register_prehook(print))(make)


def test_code_that_reads_a_cut_tensors_memory_by_itself_gets_an_error_and_no_crash():
    with pytest.raises(RuntimeError, match="data pointer"):
        on("dp2", with_logits(lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach()))))


@named("vmap")
def a_backward_pass_under_vmap(make):
    def penalty(self, x, logits, labels):
        seeds = torch.eye(3, dtype=x.dtype)
        return torch.autograd.grad(logits.mean(0), self.net[0].bias, seeds, True, is_grads_batched=True)[0]

    return with_penalty(penalty)(make)


@right
def a_hook_scripts_the_model(make):
    def end(self, outputs, batch, batch_idx):
        torch.testing.assert_close(torch.jit.script(self.net)(batch[0]), self(batch[0]))

    return trained(make, Base.loss, hooks={"on_train_batch_end": end})


@right
def a_hook_runs_batch_norm_on_the_first_rank(make):
    def end(self, outputs, batch, batch_idx):
        if self.global_rank == 0:
            self.norm(batch[0] * 3)

    def step(self, batch):
        return F.cross_entropy(self(self.norm(batch[0])), batch[2])

    return trained(make, step, hooks={"on_train_batch_end": end}, norm=nn.BatchNorm1d(4))


@right
def a_hook_traces_the_model_on_the_first_rank(make):
    def end(self, outputs, batch, batch_idx):
        if self.global_rank == 0:
            torch.testing.assert_close(torch.jit.trace(self.net, batch[0])(batch[0] + 1), self(batch[0] + 1))

    return trained(make, Base.loss, hooks={"on_train_batch_end": end})


@right
def gradients_of_activations(make):
    def step(self, batch):
        x = batch[0].clone().requires_grad_()
        logits = self(x).view(len(x), 3)
        logits.retain_grad()
        loss = F.cross_entropy(logits, batch[2]) + logits[0].sum()
        (saliency,) = torch.autograd.grad(loss, logits, retain_graph=True)
        (slope,) = torch.autograd.grad(logits, x, torch.ones_like(logits), create_graph=True)
        return loss + slope.square().mean() + (saliency * logits).sum()

    return trained(make, step)


@right
def an_attack_on_the_input(make):
    def step(self, batch):
        change = torch.zeros_like(batch[0], requires_grad=True)
        for _ in range(2):
            F.cross_entropy(self(batch[0] + change), batch[2]).backward()
            change.data += 0.1 * change.grad.sign()
            change.grad.zero_()
        return F.cross_entropy(self(batch[0] + change.detach()), batch[2])

    return trained(make, step)


@right
def accumulated_gradients_that_are_looked_at_or_lack_a_last_pass(make):
    def step(self, batch):
        if self.current_epoch == 1 and (grad := self.net[0].bias.grad) is not None:
            self.log("so far", grad.norm())
        if len(batch[0]) < 4:
            return None
        rare = self.words(batch[2]).mean() + self.net[0].bias.sum() if batch[3][0] == 0 else 0
        return self.loss(batch) + rare

    def after(self):
        if self.trainer.is_global_zero and self.global_step == 1:
            self.net[2].weight.grad.sum().item()

    return trained(make, step, loader(31, 4), {"on_after_backward": after}, {"accumulate_grad_batches": 3})


@right
def a_copy_of_the_module_and_gradients_for_each_sample(make):
    def step(self, batch):
        teacher = copy.deepcopy(self)
        slopes = torch.vmap(torch.func.grad(lambda row: teacher(row).square().sum()))(batch[0])
        return F.cross_entropy(self(batch[0] + slopes.detach()), batch[2])

    return trained(make, step)


@right
def packed_sequences(make):
    def step(self, batch):
        packed = nn.utils.rnn.pack_padded_sequence(batch[0][..., None], batch[2] + 1, True, enforce_sorted=False)
        output, (last, _) = self.rnn(packed)
        padded, lengths = nn.utils.rnn.pad_packed_sequence(output, batch_first=True)
        return F.cross_entropy(padded.sum(1) / lengths[:, None] + last[-1], batch[2])

    torch.manual_seed(0)
    return trained(make, step, rnn=nn.LSTM(1, 3, 2))


@right
def lazy_layers(make):
    return trained(make, lambda self, batch: F.cross_entropy(self.lazy(batch[0]), batch[2]), lazy=nn.LazyBatchNorm1d())


@right
def sparse_gradients_and_an_unused_layer(make):
    torch.manual_seed(0)
    table = nn.Embedding(29, 3, sparse=True)
    return trained(make, lambda self, batch: F.cross_entropy(self.table(batch[3]), batch[2]), table=table)


@right
def a_step_that_takes_the_iterator(make):
    module = model({"training_step": lambda self, dataloader_iter: self.loss(next(dataloader_iter)[0])}, {})
    make().fit(module, loader())
    return module.state_dict()


@right
def a_distributed_sampler(make):
    rows = loader().dataset
    sampler = DistributedSampler(rows, group.current.size, group.current.rank)
    return trained(make, Base.loss, DataLoader(rows, 12, sampler=sampler))


@right
def a_hook_that_changes_the_batch(make):
    def start(self, batch, batch_idx):
        batch[0].sub_(batch[0].mean(0))
        batch[2] = batch[2].flip(0)

    return trained(make, Base.loss, hooks={"on_train_batch_start": start})


@right
def a_hook_that_changes_weights_on_the_first_rank(make):
    def end(self, outputs, batch, batch_idx):
        if self.trainer.is_global_zero:
            with torch.no_grad():
                self.net[0].bias.add_(batch[0].std() / 10)

    return trained(make, Base.loss, hooks={"on_train_batch_end": end})


@right
def a_metric_in_a_callback(make):
    class Counting(pl.Callback):
        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            total.update(batch[1])

        def on_validation_epoch_end(self, trainer, module):
            module.log("total", total.compute())

    total = tm.SumMetric().set_dtype(torch.float64)
    return validated(partial(make, callbacks=Counting()), lambda self, batch: None)[0]


@right
def a_guarded_collective_and_gathers_of_whole_values(make):
    def step(self, batch):
        total = batch[1].sum()
        if dist.is_initialized():
            dist.all_reduce(total)
        self.seen.append(self.all_gather(batch[1]).flatten() * total)

    hooks = {"on_validation_epoch_end": lambda self: self.log("sum", self.all_gather(torch.cat(self.seen)).sum())}
    return validated(make, step, hooks=hooks, seen=[])[0]


@right
def a_logger_that_only_the_first_rank_has_read(make):
    class Keeping(pl.loggers.logger.DummyLogger):
        @pl.utilities.rank_zero_only
        def log_rows(self, rows):
            seen.append(rows.tolist())

    def step(self, batch):
        assert isinstance(self.logger, Keeping)
        self.logger.log_rows(batch[1] * 2)
        self.print(batch[3] + 1)

    seen = []
    validated(partial(make, logger=Keeping()), step)
    return group.current.broadcast("what it saw", seen)


@right
def tensors_that_outlive_their_batch(make):
    def step(self, batch):
        self.last = self(batch[0])
        self.column = self.last[:, 0]

    def read(self):
        with torch.inference_mode():
            self.column.zero_()
        return type(self.last) is torch.Tensor, pickle.loads(pickle.dumps(copy.deepcopy(self.last)))

    kind, last = validated(make, step, read)[1]
    return float(kind), last


@named("gather_rows")
def one_rank_reads_rows(make):
    return validated(make, lambda self, batch: self.trainer.is_global_zero and self(batch[0]).tolist())


@named("set")
def ranks_reduce_in_another_order(make):
    def step(self, batch):
        for name, factor in sorted({"zero": 0.0, "one": 1.0}.items(), reverse=self.global_rank == 1):
            self.log(name, (batch[1] * factor).mean())

    return validated(make, step)


@named("sorted")
def ranks_log_in_another_order(make):
    def step(self, batch):
        for name, factor in sorted({"zero": 0.0, "one": 1.0}.items(), reverse=self.global_rank == 1):
            self.log(name, (batch[1] * torch.tensor(factor)).mean())

    return validated(make, step)


@named("random numbers")
def one_rank_draws(make):
    return validated(make, lambda self, batch: (self.global_rank and torch.rand(1), F.dropout(batch[0]).sum()))


@named("appends to")
def a_file_is_appended_to(make):
    def step(self, batch):
        with open("rows.txt", "a") as file:
            file.write("a batch\n")

    return validated(make, step)


@named("only some ranks kept")
def one_rank_keeps_a_tensor(make):
    def step(self, batch):
        logits = self(batch[0])
        self.last = logits if self.global_rank == 0 else None

    def end(self):
        try:
            self.global_rank or self.last.sum()
        except lockstep.UsageError as error:
            self.error = str(error)

    error = validated(make, step, lambda self: self.error, hooks={"on_validation_epoch_end": end}, error="")[1]
    raise lockstep.UsageError(group.current.broadcast("the error", error))


@named("TorchScript", "gather_rows")
def a_trace_writes_to_a_view(make):
    return with_logits(lambda x: torch.jit.trace(zeroed_column, torch.ones(2, 3))(x))(make)


@right
def gradients_that_are_kept_beyond_their_step(make):
    kept = []

    def keep(self, optimizer):
        kept.extend([self.net[0].weight.grad] * (self.global_step % 3 == 0))

    return trained(make, Base.loss, hooks={"on_before_optimizer_step": keep}), kept


@right
def hooks_that_wait_for_several_gradients(make):
    def step(self, batch):
        x = batch[0].clone().requires_grad_()
        hidden = self.net[0](x)
        column = hidden[:, 1]
        unused = hidden * 2
        logits = Normalise.apply(self.net[1:](hidden))
        watched = [x, hidden, column, unused, logits, self.net[2].bias]
        register_multi_grad_hook(watched, lambda all: seen.append([-1 if e is None else e.norm().item() for e in all]))
        register_multi_grad_hook(watched[:2], lambda first: seen.append([first.norm().item()]), mode="any")
        return F.cross_entropy(logits, batch[2]) + column[0] * column.sum()

    seen = []
    trained(make, step, loader(12), options={"max_epochs": 1})
    assert len(seen) == 2
    return sorted(seen, key=len)


@right
def hooks_on_weights_while_gradients_accumulate(make):
    def start(self):
        self.net[0].weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        self.net[2].bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", bias.grad / 2))

    return trained(make, Base.loss, loader(31, 4), {"on_train_start": start}, {"accumulate_grad_batches": 3})


class Doubling(nn.Linear):
    def forward(self, x):
        return super().forward(x.mul_(2))


@right
def replicated_inputs_of_layers_that_are_written_to(make):
    def step(self, batch):
        noise = torch.arange(48, dtype=torch.float64).view(12, 4).sin()
        logits = self(noise) + self.doubling(noise.cos()) + self(batch[0])
        noise.data.mul_(3)
        return F.cross_entropy(logits, batch[2])

    torch.manual_seed(0)
    return trained(make, step, loader(24), doubling=Doubling(4, 3))


class SavesItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


def test_a_write_to_what_a_custom_function_has_saved_is_an_error_as_on_one_device():
    def step(self, batch):
        scale = batch[0][:, :3] * 1
        logits = SavesItsInput.apply(self(batch[0]), scale)
        scale[:, 0].mul_(2)
        return logits.sum()

    for run in (lambda f: f(stock_trainer), partial(on, "dp2")):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            run(lambda make: trained(make, step))


@named("gradient edge")
def a_gradient_edge(make):
    return with_logits(lambda x: torch.autograd.graph.get_gradient_edge(x))(make)


@named("batch is over")
def a_hook_from_an_earlier_batch(make):
    def step(self, batch):
        logits = self(batch[0])
        logits.register_hook(torch.neg)
        self.losses.append(logits.sum())
        return sum(self.losses) if len(self.losses) == 2 else None

    return trained(make, step, losses=[])


def shifted(samples):
    rows = torch.stack([each[0] for each in samples])
    return {"inputs": rows[:, :-1], "targets": rows[:, 1:], "same": rows, "again": rows}


def overlapping(samples):
    batch = shifted(samples)
    return batch | {"targets": batch["same"].view(-1)[: 3 * len(samples)].view(-1, 3)}


def with_fields(collate):
    def step(self, batch):
        batch["inputs"][:, 1].mul_(2)
        batch["targets"][0].add_(1)
        batch["again"].sub_(0.5)
        return F.mse_loss(self(batch["same"]) * batch["inputs"], batch["targets"])

    return lambda make: trained(make, step, loader(collate_fn=collate))


RIGHT |= {
    "fields that are views of one tensor": with_fields(shifted),
    "such fields from per_shard": with_fields(lockstep.per_shard(shifted)),
    "fields whose rows overlap": with_fields(overlapping),
}


@right
def tensors_that_a_later_batch_goes_on_with(make):
    """A hidden state that is cut off from its past, and a perturbation that learns from batch to batch."""

    def step(self, batch):
        if self.state is None:
            self.state = torch.zeros_like(batch[0][:, :3])
            self.change = torch.zeros_like(batch[0], requires_grad=True)
        else:
            self.change.data = self.change.data + self.change.grad.sign() / 9
        self.state = self(batch[0] + self.change) + self.state.detach_() / 2
        return F.cross_entropy(self.state, batch[2])

    return trained(make, step, loader(24), state=None)


@right
def a_buffer_takes_a_tensors_memory_and_a_weight_its_gradient(make):
    def step(self, batch):
        hidden = self.net[0](batch[0])
        self.norm.running_mean.data = hidden[:, 0].detach()
        self.norm.running_var.set_(hidden[:, 1].detach())
        hidden.data.mul_(2)
        return F.cross_entropy(self.net[1:](hidden), batch[2]) * self.norm.running_mean.sum()

    return trained(make, step, loader(24), norm=nn.BatchNorm1d(12))


@right
def an_expanded_buffer_and_a_bias_for_each_sample(make):
    def step(self, batch):
        logits = lockstep.per_shard(self.net)(batch[0]) + self.holder.grid[0]
        return F.cross_entropy(F.linear(logits, self.words.weight[:3, :3], batch[0][:, :3]), batch[2])

    holder = nn.Module()
    holder.register_buffer("grid", torch.arange(3, dtype=torch.float64).expand(2, 3))
    return trained(make, step, holder=holder)


@right
def padding_in_an_encoder_that_evaluates(make):
    def encode(self, batch):
        padding = torch.arange(4) > batch[2][:, None]
        self.seen.append(self.encoder(batch[0][..., None].repeat(1, 1, 2).cumsum(2), None, padding))

    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), 1)
    hooks = {"on_validation_batch_end": lambda self, outputs, batch, _: encode(self, batch)}
    return validated(make, encode, lambda self: self.seen, hooks=hooks, encoder=encoder, seen=[])[1]


@right
def channels_last_with_a_fused_optimizer_and_accumulation(make):
    def step(self, batch):
        return F.cross_entropy(self.conv(batch[0].view(-1, 1, 2, 2).repeat(1, 2, 1, 1).cumsum(1)).flatten(1), batch[2])

    torch.manual_seed(0)
    hooks = {
        "configure_optimizers": lambda self: torch.optim.Adam(self.conv.parameters(), fused=True),
        "on_after_backward": lambda self: self.log("norm", self.conv.weight.grad.norm()),
    }
    conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    return trained(make, step, loader(), hooks, {"accumulate_grad_batches": 2}, conv=conv)


@right
def samples_of_a_tensor_class(make):
    with tv_tensors.set_return_type("TVTensor"):
        data = DataLoader([tv_tensors.Mask(x[None]) for x in loader().dataset.tensors[0]], 12)
        step = lambda self, batch: self.seen.append(float(type(batch) is tv_tensors.Mask))  # noqa: E731
        return validated(make, step, lambda self: self.seen, data, seen=[])[1]


@right
def a_progress_bar_that_reads_the_batch(make):
    class Reading(pl.callbacks.TQDMProgressBar):
        def on_validation_batch_end(self, trainer, module, outputs, batch, *_):
            if trainer.is_global_zero:
                seen.append(batch[1].sum().item())

    seen = []
    validated(partial(make, callbacks=Reading(), enable_progress_bar=True), lambda self, batch: None)
    return group.current.broadcast("what it saw", seen)


@pytest.fixture(scope="module")
def on_ranks():
    def error_of(program, make):
        with pytest.raises(lockstep.UsageError) as caught:
            program(make)
        return str(caught.value)

    def run(make):
        results = {name: program(make) for name, program in RIGHT.items()}
        return results | {name: error_of(program, make) for name, (program, _) in NAMED.items()}

    return on("ddp2", run)


@pytest.mark.parametrize("name", RIGHT)
def test_it_gives_one_devices_result(name, on_ranks):
    wanted = RIGHT[name](stock_trainer)
    for found in (*on("dp3", RIGHT[name]), *(rank[name] for rank in on_ranks)):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-9, check_dtype=False)


@pytest.mark.parametrize("name", NAMED)
def test_it_ends_with_the_users_line(name, on_ranks):
    message = on_ranks[0][name]
    assert re.search(r"(test_hazards.py|<dynamic-code>):\d+", message), message  # the ranks get this file pickled
    assert all(word in message for word in NAMED[name][1]), message


def test_a_hook_that_draws_on_the_first_rank_moves_every_ranks_generator():
    def start(self, batch, batch_idx):
        if self.trainer.is_global_zero:
            torch.rand(3)

    run = with_logits(lambda x: F.dropout(x, 0.3), hooks={"on_train_batch_start": start})
    assert_same(on("ddp2", run), on("dp1", run) * 2)


def test_ranks_whose_whole_code_differs_in_the_last_bits_stay_equal():
    def step(self, batch):
        error = 1 + 1e-13 * self.global_rank
        self.level.add_(self.words.weight.detach().sum() * error)
        return self.loss(batch) + self.words.weight.square().sum() * error + self.net[0].bias.square().sum() * error

    def run(make):
        drift.CHECK_EVERY = 3
        module = model({"training_step": lambda self, batch, _: step(self, batch)}, {})
        module.register_buffer("level", torch.zeros(()))
        make().fit(module, loader())
        return module.state_dict()

    assert_same(*on("ddp2", run), 0)


@pytest.mark.parametrize("layout", ["dp1", "dp2", "ddp2"])
def test_a_layer_in_eval_mode_stays_so_and_a_whole_network_does_not(layout):
    def run(make):
        frozen = nn.BatchNorm1d(3).eval()
        network = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()

        def step(self, batch):
            return F.cross_entropy(self.network(self.frozen(self(batch[0]))), batch[2])

        trained(make, step, frozen=frozen, network=network)
        return int(frozen.num_batches_tracked), int(network[1].num_batches_tracked)

    assert on(layout, run)[0] == (0, 6)


def test_batch_norm_by_shard_is_that_of_each_shard_alone():
    def run(make):
        norm = nn.BatchNorm1d(4)
        module = model({"training_step": lambda self, batch, _: self.seen.append(self.norm(batch[0]).detach())}, {})
        module.norm = norm
        module.seen = []
        make(strategy_options={"sync_batchnorm": False}, max_epochs=1).fit(module, loader(12))
        return module.seen[0], norm.running_mean

    halves = loader(12).dataset.tensors[0].chunk(2)
    wanted = torch.cat([F.batch_norm(half, None, None, training=True) for half in halves]), halves[0].mean(0) / 10
    assert_same(on("dp2", run) + on("ddp2", run), [wanted] * 3)


def test_layers_match_one_device_when_a_rank_has_one_row_and_another_none():
    def run(make):
        torch.manual_seed(0)
        pictures = nn.Sequential(
            *(nn.Conv2d(1, 4, 1), nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.PReLU(4), nn.Dropout2d(0.2)),
            *(
                nn.ConvTranspose2d(4, 4, 2),
                nn.InstanceNorm2d(4, affine=True),
                nn.BatchNorm2d(4).eval(),
                nn.MaxPool2d(2, 1),
            ),
        ).to(memory_format=torch.channels_last)
        layers = {"pictures": pictures, "rnn": nn.GRU(4, 4, batch_first=True), "norm": nn.RMSNorm(4)}
        layers["attention"] = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

        def step(self, batch):
            x = F.dropout(self.pictures(batch[0].view(-1, 1, 2, 2)), 0.2).flatten(2)
            x = self.attention(x + self.words(batch[2])[:, None, :4])
            return F.cross_entropy(self.rnn(self.norm(x))[0][:, -1], batch[2])

        return trained(make, step, loader(6, 2), **layers)

    assert_same(on("ddp3", run), on("dp1", run) * 3)
