"""Other people's code gives one device's result, with nothing declared and without a word."""

import io
from contextlib import redirect_stderr

import pytest
from harness import on, stock_trainer
from programs import DRAWING, PROGRAMS, assert_alike


def quietly(program, make):
    with redirect_stderr(io.StringIO()) as said:
        return program(make), said.getvalue()


def expected(name):
    """Where a step draws, the oracle is one device with the same seeds."""
    return on("dp1", PROGRAMS[name])[0] if name in DRAWING else PROGRAMS[name](stock_trainer)


@pytest.fixture(scope="module")
def on_three_ranks():
    return on("ddp3", lambda make: {name: quietly(program, make) for name, program in PROGRAMS.items()})


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_one_devices_result_without_a_warning(name, on_three_ranks):
    wanted = expected(name)
    for found, said in [*on("dp2", lambda make: quietly(PROGRAMS[name], make)), *(r[name] for r in on_three_ranks)]:
        assert said == ""
        assert_alike(found, wanted)
