"""Prompts and answers become the right tokens, whatever the file, and bad input gets a short error."""

import base64
import json
import lzma
import shutil
from datetime import date
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny_decoder
import tiny_encoder
import torch

from lockstep import UsageError
from lockstep_examples.data.prompt_table import PromptTable
from lockstep_examples.hugging_face.chat import Chat, fetch_tokenizer
from lockstep_examples.models.lora import LoRA

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
ODD = ["None", "NA", "007", "-", "null", "1.50", 'def f():\n    return "a, b"\n\nf()', "naïve 🙂"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: tiny_decoder.save(tmp_path_factory.mktemp(kind), kind) for kind in ("llama", "gpt2")}


def loaded(path, model, state=None, **options):
    data = PromptTable(path, "Q", "A", model, **options)
    if state:
        data.load_state_dict(state)
    data.setup("fit")
    return data


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered(answers):
    return [{"Q": f"q{at}", "A": answer} for at, answer in enumerate(answers)]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_any_text_is_an_answer_and_only_it_and_the_end_of_its_turn_are_learnt(kind, models, tmp_path):
    rows, path = numbered([*ODD, *ODD, ""]), tmp_path / f"rows.{kind}"
    if kind == "jsonl":
        jsonl(path, rows)
    else:
        getattr(pd.DataFrame(rows), f"to_{kind}")(path, index=False)
    data = loaded(path, models["llama"])
    assert sum(len(data.splits[name]) for name in ("train", "val", "test")) == 16
    assert data.true_values("predict") == [row["A"] for row in rows]

    tokenizer = transformers.AutoTokenizer.from_pretrained(models["llama"])
    batch = data.collate(data.splits["predict"][:16])
    for row, ids, mask, labels in zip(rows, batch["input_ids"], batch["attention_mask"], batch["labels"], strict=False):
        assert tokenizer.decode(ids[mask == 1]) == f"<turn>u\n{row['Q']}<end>\n<turn>a\n{row['A']}<end>"
        assert tokenizer.decode(labels[labels != -100]) == f"{row['A']}<end>"
        assert torch.equal(labels[labels != -100], ids[labels != -100])


def test_a_tokenizer_without_a_template_or_a_pad_token_gets_a_plain_format(models):
    chat = Chat(fetch_tokenizer(str(models["gpt2"])))
    batch = chat.for_learning(chat.encode(["Why?", "A longer one"], ["So.", "Yes"]))
    ids, mask, labels = (each[0] for each in batch.values())
    assert chat.tokenizer.decode(ids[mask == 1]) == "Question: Why?\nAnswer: So.<|endoftext|>"
    assert chat.tokenizer.decode(labels[labels != -100]) == " So.<|endoftext|>"


def test_long_rows_are_cut_and_counted_and_those_with_no_answer_left_are_only_predicted(models, tmp_path, capsys):
    rows = numbered(["short"] * 14 + ["long " * 20] * 3) + [{"Q": "x" * 40 + end, "A": "lost"} for end in "ab"]
    path = jsonl(tmp_path / "rows.jsonl", rows)
    data = loaded(path, models["llama"], max_length=30)
    assert "more than 30 tokens: 5. Their answers are cut, and 2 with nothing left" in capsys.readouterr().err
    scored = [example for name in ("train", "val", "test") for example in data.splits[name]]
    assert (len(scored), len(data.splits["predict"])) == (17, 19)
    assert all(len(answer) and len(prompt) + len(answer) <= 30 for prompt, answer in scored)
    assert sum(answer[-1] not in data.chat.end_ids for _, answer in scored) == 3
    with pytest.raises(UsageError, match=r"Raise data\.max_length"):
        loaded(path, models["llama"], max_length=5)


def test_rows_and_prompts_are_cut_to_the_models_positions(models, tmp_path):
    data = loaded(jsonl(tmp_path / "rows.jsonl", numbered(["long " * 40] * 16)), models["gpt2"])
    assert data.collate(data.splits["train"])["input_ids"].shape[1] == 96
    model = LoRA(models["gpt2"], **data.model_args(), max_new_tokens=8).eval()
    model.load_pretrained()
    same_end = "word " * 30
    first, second = model.answer([f"One {same_end}", f"Quite another {same_end}"])
    assert first == second != ""


def test_of_another_file_only_new_prompts_with_answers_are_scored(models, tmp_path):
    state = loaded(jsonl(tmp_path / "old.jsonl", numbered(["a"] * 20)), models["llama"]).state_dict()
    bare = loaded(jsonl(tmp_path / "bare.jsonl", [{"Q": "one"}, {"Q": "two"}]), "gone", state)
    assert list(bare.splits) == ["predict"]
    assert bare.identifiers("predict") == {"prompt": ["one", "two"]}
    more = loaded(jsonl(tmp_path / "more.jsonl", numbered(["b"] * 25)), "gone", state)
    assert len(more.splits["test"]) == 3 + 5


@pytest.mark.parametrize(
    ("last_row", "options", "words"),
    [
        ({"Q": "q", "A": {"text": "a"}}, {}, "row 21 .* 'a' is a list or an object, and data.answer"),
        ({"Q": [{"role": "user"}], "A": "a"}, {}, "row 21 .* data.prompt needs a text"),
        ({"A": "a"}, {}, "row 21 .* an answer and no 'q'"),
        ({}, {"answer": "reply"}, "no column 'reply', which data.answer names"),
        ({}, {"prompt": "ask"}, "no column 'ask', which data.prompt names"),
    ],
)
def test_a_wrong_key_or_a_nested_value_is_named(last_row, options, words, models, tmp_path):
    path = jsonl(tmp_path / "rows.jsonl", [*numbered(["a"] * 20), last_row])
    with pytest.raises(UsageError, match=words):
        PromptTable(path, **{"prompt": "Q", "answer": "A"} | options, model=models["llama"]).setup("fit")


def test_a_parquet_column_of_lists_is_named(models, tmp_path):
    pd.DataFrame(numbered([["a", "b"]] * 20)).to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(UsageError, match="'a' is a list or an object"):
        loaded(tmp_path / "rows.parquet", models["llama"])


def test_a_model_that_is_missing_or_an_encoder_or_without_its_tokenizer_is_refused(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt2")
    transformers.LlamaConfig().save_pretrained(tmp_path / "llama")
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    tiny_encoder.save(tmp_path / "bert")
    causes = {"gone": "Cannot get the config", "bert": "does not continue a text", "t5": "does not continue a text"}
    for name, words in (causes | dict.fromkeys(("gpt2", "llama"), r"tokenizer\.save_pretrained")).items():
        with pytest.raises(UsageError, match=words):
            PromptTable(None, "prompt", "answer", tmp_path / name).setup("fit")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"targets": ["q_proj", "query"]}, r"names query, .*\[q_proj,k_proj,"),
        ({"targets": "lm_head"}, "names lm_head"),
        ({"rank": 0}, "model.rank"),
        ({"base_dtype": "int8"}, "float32 or bfloat16"),
    ],
)
def test_wrong_options_of_the_model_are_named(options, words, models):
    data = PromptTable(None, "prompt", "answer", models["llama"])
    data.setup("fit")
    with pytest.raises(UsageError, match=words):
        LoRA(models["llama"], **data.model_args(), **options)


def test_weights_that_are_damaged_or_another_models_are_refused(models, tmp_path):
    data = PromptTable(None, "prompt", "answer", models["llama"])
    data.setup("fit")
    with pytest.raises(UsageError, match=r"weights in .* lack"):
        LoRA(models["gpt2"], **data.model_args()).load_pretrained()
    (tmp_path / "model.safetensors").write_bytes((models["llama"] / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(UsageError, match="Cannot get the weights"):
        LoRA(tmp_path, **data.model_args()).load_pretrained()


def repacked(packed, **changes):
    parts = json.loads(lzma.decompress(base64.urlsafe_b64decode(packed))) | changes
    return base64.urlsafe_b64encode(lzma.compress(json.dumps(parts).encode())).decode()


def test_a_strangers_checkpoint_chooses_no_code_and_no_file(models, tmp_path):
    packed, mark = fetch_tokenizer(str(models["llama"])), tmp_path / "mark"
    with pytest.raises(UsageError, match="unsafe"):
        Chat(repacked(packed, template="{{ cycler.__init__.__globals__.os.mkdir('" + str(mark) + "') }}"))
    # transformers would save each of several templates as a file of its name.
    Chat(repacked(packed, template={"default": "", "../../mark": ""})).tokenizer.save_pretrained(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]

    chosen = {"attn_implementation": "no/such-kernel", "auto_map": {"AutoModelForCausalLM": "code.Model"}}
    architecture = json.dumps(json.loads((models["llama"] / "config.json").read_text()) | chosen)
    config = LoRA(models["llama"], architecture, packed, {}).net.config
    assert config._attn_implementation == "sdpa" and not hasattr(config, "auto_map")


def test_a_template_writes_the_day_on_which_the_run_began(models, tmp_path, monkeypatch):
    shutil.copytree(models["llama"], tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + tiny_decoder.TEMPLATE)
    monkeypatch.setattr("lockstep_examples.hugging_face.chat.date", SimpleNamespace(today=lambda: date(1999, 12, 31)))
    packed = fetch_tokenizer(str(tmp_path))
    monkeypatch.undo()
    chat = Chat(packed)
    assert chat.tokenizer.decode(chat.encode(["q"], ["a"])[0].prompt).startswith("31 Dec 1999<turn>")
