"""The text stream gives each byte once, and the language model scores it as a loop over bytes would."""

import gzip
import math
import random
import shutil
import tracemalloc
from itertools import chain
from pathlib import Path

import pytest
import torch
from harness import assert_same, checkpoint, evaluate, metrics, on, train
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from lockstep import UsageError
from lockstep_data.text import file as text_file
from lockstep_data.text import overlap as text_overlap
from lockstep_examples.data.text import PADDING, Text
from lockstep_examples.models.language_model import LanguageModel

_draw = random.Random(0)
PROSE = "".join(f"{line} {'né ' * _draw.randrange(8)}\n" for line in range(600))


@pytest.fixture
def load(tmp_path):
    def load(content=PROSE, name="text.txt", state=None, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        data = Text(str(tmp_path / name), **{"length": 40, "batch_size": 7} | options)
        if state:
            data.load_state_dict(state)
        data.setup("fit")
        return data

    return load


def rows(loader):
    return [bytes(row[row != PADDING].tolist()) for batch in loader for row in batch]


def everything(data):
    return [rows(loader) for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())]


@given(st.text("ab \né東😀"), st.integers(1, 12))
def test_the_samples_are_the_text_in_pieces_no_longer_than_asked(tmp_path_factory, content, length):
    path = tmp_path_factory.getbasetemp() / "pieces.txt"
    path.write_bytes(content.encode())
    pieces = list(text_file.TextFile(path, "utf_8", length).index())
    assert b"".join(pieces) == content.encode()
    assert all(0 < len(piece) <= length for piece in pieces)


def test_each_line_is_in_one_split(load):
    splits = everything(load())
    assert sorted(b"".join(chain(*splits)).decode().splitlines()) == sorted(PROSE.splitlines())
    assert len(splits[0]) / sum(map(len, splits)) == pytest.approx(0.9, abs=0.02)
    assert min(map(len, splits)) > 5


@pytest.mark.parametrize(
    ("content", "name"),
    [
        *((PROSE.encode(each), "a.txt") for each in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")),
        *((PROSE.replace("\n", end), "a.txt") for end in ("\r\n", "\r")),
        *((gzip.compress(PROSE.encode()), name) for name in ("a.txt.gz", "a.txt")),
    ],
    ids=range(9),
)
def test_a_text_as_people_save_it_gives_the_same_batches(load, content, name):
    assert everything(load(content, name)) == everything(load())


@pytest.mark.parametrize("shift", range(3))
def test_a_letter_across_the_end_of_the_examined_start_is_still_utf_8(load, monkeypatch, shift):
    monkeypatch.setattr(text_file, "START_BYTES", 64)
    content = "a" * shift + "東京東京東京東\n" * 50
    assert len(b"".join(chain(*everything(load(content))))) == len(content.encode())


def test_the_order_changes_with_the_epoch_and_the_seed_and_not_with_workers(load, monkeypatch):
    def order(seed, epoch, **options):
        monkeypatch.setenv("PL_GLOBAL_SEED", str(seed))
        loader = load(shuffle_buffer=50, **options).train_dataloader()
        loader.sampler.set_epoch(epoch)  # as Lightning does
        return rows(loader)

    first = order(0, 1)
    assert order(0, 1, num_workers=2) == first
    for other in (order(0, 2), order(1, 1)):
        assert other != first
        assert sorted(other) == sorted(first)


def test_a_long_line_is_never_held_whole(load):
    data = load("abc " * 2_000_000, length=4096, shuffle_buffer=10)
    tracemalloc.start()
    count = sum(map(len, data.splits["train"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count > 7_000_000
    assert peak < 1_000_000


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.txt.xz", "a.txt.bz2", "a.txt.zst"])
def test_a_short_run_sees_all_parts_of_a_long_file_and_a_whole_one_each_line(load, tmp_path, name):
    with xopen(tmp_path / name, "wt", encoding="utf-16", threads=0) as file:
        file.write("".join(f"{line:039}\n" for line in range(10_000)))
    train, val, test = (
        [int(row) for row in part]
        for part in everything(load((tmp_path / name).read_bytes(), name, shuffle_buffer=2000))
    )
    assert {line // 2500 for line in train[:100]} == {line // 2500 for line in val[:200]} == {0, 1, 2, 3}
    assert sorted(train + val + test) == list(range(10_000))


@pytest.mark.parametrize("gap", [" ", "\n"], ids=["one line", "many lines"])
def test_an_edited_text_is_tested_on_nothing_that_was_trained_on(load, gap):
    def words(part):
        return {word for row in part for word in row.split() if len(word) == 7}

    old, new = (gap.join(f"{_draw.getrandbits(28):07x}" for _ in range(count)) + gap for count in (3000, 300))
    trained = load(old, "old.txt", length=128)
    later = load(old[:800] + "an edit" + gap + "x" * 47 + gap + old[800:] + new, state=trained.state_dict(), length=128)
    tested = words(rows(later.test_dataloader()))
    assert len(tested & words([new.encode()])) > 280
    assert not tested & words(rows(trained.train_dataloader()))


def test_a_text_too_long_to_remember_whole_is_not_tested_once_it_is_edited(load, monkeypatch):
    monkeypatch.setattr(text_overlap, "MOST_SAMPLES", 20)
    assert list(load(PROSE + "More.\n", state=load().state_dict()).splits) == ["predict"]


def test_another_text_is_tested_whole(load):
    data = load("Other words.\n", state=load().state_dict())
    assert (list(data.splits), rows(data.test_dataloader())) == (["test"], [b"Other words.\n"])


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", {}, "holds no text"),
        ("one line\n", {}, "too short"),
        (random.Random(0).randbytes(5000), {}, "neither Unicode nor"),
        (gzip.compress(PROSE.encode())[:-20], {}, "Check that it is whole"),
        (PROSE, {"encoding": "elvish"}, "unknown encoding"),
        (PROSE, {"length": 100_000}, "past the limits"),
        (PROSE, {"shuffle_buffer": 10**9}, "past the limits"),
    ],
    ids=range(7),
)
def test_bad_input_is_refused_with_its_cause(load, content, options, cause):
    with pytest.raises(UsageError, match=cause):
        load(content, **options)


def test_bits_per_byte_are_those_of_a_loop_that_hides_each_byte_and_all_after_it(load):
    data, model = load(), LanguageModel(width=8, layers=1, heads=2).double()
    bits = [
        -model(torch.tensor([[*row[:at], 0]]))[0, at].log_softmax(0)[byte].item() / math.log(2)
        for row in rows(data.test_dataloader())
        for at, byte in enumerate(row)
    ]
    (values,) = on("dp3", lambda make_trainer: make_trainer().test(model, data, verbose=False))[0]
    assert values["test/bits_per_byte"] == pytest.approx(sum(bits) / len(bits), rel=1e-6)


@pytest.mark.slow
def test_two_devices_with_workers_train_the_weights_of_one_and_write_its_sample(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    options = "experiment=language_model", "data.path=prose.txt", "model.width=16", "trainer.precision=64-true"
    options += "trainer.max_steps=20", "trainer.val_check_interval=10", "callbacks.sample.size=20"  # over 3 epochs
    train(*options, "output_dir=one", cwd=tmp_path).succeeds()
    train(*options, "strategy=dp", "trainer.gpus=2", "data.num_workers=2", "output_dir=two", cwd=tmp_path).succeeds()
    assert_same(checkpoint(tmp_path / "two")["state_dict"], checkpoint(tmp_path / "one")["state_dict"])
    assert (tmp_path / "one/sample.txt").read_bytes() == (tmp_path / "two/sample.txt").read_bytes() != b""
    evaluate("ckpt_path=two/checkpoints/best.ckpt", "output_dir=eval", cwd=tmp_path).succeeds()
    score = metrics(tmp_path / "eval")["test/bits_per_byte"]
    assert 4 > score == pytest.approx(metrics(tmp_path / "one")["test/bits_per_byte"])


def test_a_passage_that_the_file_repeats_is_in_one_split(load):
    lines = [f"{at:03} is a line of a poem, like this\n" for at in range(170)]
    trained, val, test = map(set, everything(load("".join(lines * 3))))
    assert (len(trained | val | test), len(trained) + len(val) + len(test)) == (170, 170)
    assert min(len(val), len(test)) >= 5


def test_a_run_that_split_by_place_goes_on_doing_so(load):
    lines = [f"{at:03} is a line of a poem, like this\n".encode() for at in range(300)]
    earlier = load(b"".join(lines), state=load(b"".join(lines)).state_dict() | {"fingerprint": "", "by_content": False})
    state = {key: value for key, value in earlier.state_dict().items() if key != "by_content"}
    places = torch.randperm(100, generator=torch.Generator().manual_seed(0))[-5:].tolist()
    expected = [line for at, line in enumerate(lines) if at % 100 in places]
    assert sorted(rows(load(b"".join(lines), state=state).test_dataloader())) == expected


@pytest.mark.parametrize("kind", ["tar", "gztar", "xztar", "zip"])
def test_an_archive_is_named_as_one(load, tmp_path, kind):
    (tmp_path / "book").mkdir()
    (tmp_path / "book" / "one.txt").write_text(PROSE)
    with pytest.raises(UsageError, match="tar or zip archive"):
        load(Path(shutil.make_archive(tmp_path / "all", kind, tmp_path / "book")).read_bytes(), "text.gz")
