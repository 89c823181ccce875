"""Other people's code either gives stock Lightning's result on one device, or is told why not."""

import pytest
from harness import on, stock_trainer
from programs import RIGHT, TOLD, assert_alike, with_findings

import lockstep
from lockstep.distributed import group


def each_program(make):
    return {
        name: with_findings(program, make) for name, program in (RIGHT | {k: v[0] for k, v in TOLD.items()}).items()
    }


@pytest.fixture(scope="module", params=["in the reports", "apart, as between GPUs"])
def on_three_ranks(request):
    host = {"cpu"} if request.param == "in the reports" else set()

    def run(make):
        group.THROUGH_THE_HOST = host
        return each_program(make)

    return on("ddp3", run)


@pytest.mark.parametrize("layout", ["dp2", "dp3"])
@pytest.mark.parametrize("name", RIGHT)
def test_a_program_gives_one_devices_result_without_a_warning(name, layout):
    [(found, findings)] = on(layout, lambda make: with_findings(RIGHT[name], make))
    assert findings == []
    assert_alike(found, RIGHT[name](stock_trainer))


@pytest.mark.parametrize("name", TOLD)
def test_a_program_that_depends_on_the_cut_gets_one_warning_and_runs_on(name):
    program, words = TOLD[name]
    [(_, findings)] = on("dp2", lambda make: with_findings(program, make))
    assert len(findings) == 1
    assert all(word in findings[0] for word in words), findings


@pytest.mark.parametrize("name", TOLD)
def test_strict_makes_the_warning_an_error(name):
    with pytest.raises(lockstep.UsageError, match=TOLD[name][1][0]):
        on("dp3", lambda make: with_findings(TOLD[name][0], make, strict=True))


def test_every_rank_gets_the_same_results_and_warnings(on_three_ranks):
    for name, program in RIGHT.items():
        wanted = program(stock_trainer)
        for found, findings in (rank[name] for rank in on_three_ranks):
            assert findings == [], name
            assert_alike(found, wanted, name)
    for name, (_, words) in TOLD.items():
        assert all(words[0] in " ".join(rank[name][1]) for rank in on_three_ranks), name
