"""At a `breakpoint()` under ddp any tensor can be looked at, and the run goes on as if nobody had."""

import io
import pickle
import sys

import pytest
from harness import assert_same, on, start_ranks
from programs import loader, trained
from torch.nn import functional as F

LOOK = "!seen.append({}.detach().clone())"


def run(make, keys, where):
    """`keys` are typed at the prompts. Returns the weights, and what was seen."""
    if keys:
        sys.stdin = io.StringIO("\n".join(keys))
    seen = []

    def stop_at(place, self):
        return where == place and self.global_step == 1 and self.trainer.fit_loop.epoch_loop.batch_idx == 3

    def hidden_of(self, batch, seen):
        hidden = self.net[0](batch[0])
        if stop_at("every rank", self):
            breakpoint()
        doubled = hidden * 2
        doubled.relu_()
        hidden.add_(1)
        return doubled + hidden

    def step(self, batch, seen=seen):
        def on_gradient(gradient, seen=seen):
            if stop_at("the backward pass", self):
                breakpoint()
            return gradient

        hidden = F.dropout(hidden_of(self, batch, seen), 0.2)
        hidden.register_hook(on_gradient)
        if stop_at("the first rank", self) and self.global_rank == 0:
            breakpoint()
        return F.cross_entropy(self.net[2](hidden), batch[2])

    return trained(make, step, loader(32, 8), options={"max_epochs": 1, "accumulate_grad_batches": 2})[0], seen


SESSIONS = {
    "every rank": [
        *(
            "p batch[0]",
            "p batch[0].new_empty(3).normal_()",
            LOOK.format("batch[0]"),
            LOOK.format("hidden.mean(0)"),
            "n",
        ),
        *(LOOK.format("doubled"), "n", LOOK.format("doubled"), LOOK.format("hidden"), LOOK.format("self(batch[0])")),
        *(LOOK.format("self.net[0].weight.grad"), "c"),
    ],
    "the first rank": ["p batch[0]", LOOK.format("batch[0][-1]"), LOOK.format("hidden"), "c"],
    "the backward pass": [LOOK.format("gradient"), "c"],
}


@pytest.mark.parametrize("where", SESSIONS)
def test_the_first_rank_sees_one_devices_tensors_and_the_weights_are_unchanged(where, tmp_path):
    def on_one_device(make):
        keys = [key for key in SESSIONS[where] if "normal_" not in key]
        return run(make, keys, where)

    (tmp_path / "one").mkdir()
    start_ranks(1, on_one_device, tmp_path / "one").succeeds()
    wanted = pickle.loads((tmp_path / "one" / "0").read_bytes())
    assert len(wanted[1]) == sum("seen" in key for key in SESSIONS[where])
    assert_same(on("ddp2", lambda make: run(make, SESSIONS[where], where))[0], wanted)


def test_a_write_at_the_prompt_is_refused_and_the_run_goes_on(tmp_path):
    job = start_ranks(2, lambda make: run(make, ["p hidden.zero_()", "c"], "every rank"), tmp_path).succeeds()
    assert "can be read but not changed" in job.output
    assert_same(pickle.loads((tmp_path / "0").read_bytes()), on("dp1", lambda make: run(make, [], "nowhere"))[0])
