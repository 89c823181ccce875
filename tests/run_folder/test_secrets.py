import re
from contextlib import nullcontext

import pytest
import torch
from harness import Job, checkpoint, evaluate, train
from subjects import TOY

import lockstep
from lockstep.run import same_settings
from lockstep.run_folder.secrets import redacted, redacted_overrides, refuse_redacted


@pytest.mark.parametrize(
    "template",
    [
        "redis://{}@host:6379/0",
        "git+https://{}@host/repository.git",
        "https://host/file?token={}&part=2",
        "https://host/file?part=2&sig={}",
        "https://host/file?X-Amz-Signature={}",
        "host=db password={} port=5",
        "--api-key={}",
    ],
)
@pytest.mark.parametrize("secret", ["abc", "s3cr3t_t0ken-x"])
def test_a_secret_inside_a_text_is_taken_out_and_the_rest_stays(template, secret):
    assert redacted({"url": template.format(secret)}) == {"url": template.format("REDACTED")}


@pytest.mark.parametrize("login", [":plum", "me:plum", "me:pl@um", "me@mail.org:plum"])
@pytest.mark.parametrize("scheme", ["redis", "ssh"])
def test_a_password_in_a_url_is_taken_out(scheme, login):
    assert "um" not in redacted(f"{scheme}://{login}@host/0")


@pytest.mark.parametrize(
    "name", ["api_key", "apiKey", "hf_token", "token", "password", "client_secret", "Authorization"]
)
def test_a_key_that_is_named_like_a_secret_loses_its_value_everywhere(name):
    config = {"data": {name: "open sesame", "copy": "x/open sesame"}}
    assert redacted(config) == {"data": {name: "REDACTED", "copy": "x/REDACTED"}}
    typed = ["-m", f"+data.{name}=open sesame", "data.copy=x/open sesame", f"+model={{rows:2,{name}:s3cret}}"]
    assert redacted_overrides(typed) == [re.sub("open sesame|s3cret", "REDACTED", each) for each in typed]


def test_a_random_text_under_any_key_is_a_secret():
    assert redacted({"wandb_key": "0123456789abcdef0123456789abcdef"}) == {"wandb_key": "REDACTED"}


def test_settings_that_only_look_like_secrets_stay():
    config = {
        "monitor": {"key": "val/top5_accuracy_macro"},
        "data": {"image_key": "image", "pad_token": "[PAD]", "max_tokens": 512, "tokenizer": "gpt2", "token": None},
        "model": {"use_auth_token": True, "cls_token": "first", "betas": (0.9, 0.99), "author": "me"},
        "urls": ["ssh://git@host/a.git", "abfss://box@account/x", "https://host/a@2x.png?page=2", "https://h?to=a@b"],
    }
    assert redacted(config) == config


@pytest.mark.parametrize("name", ["pool_token", "summary_token", "pad_token", "query_token"])
@pytest.mark.parametrize("value", ["cls", "average", "first_last", "[CLS]", "<|reserved_token_0|>", "\n", "50256"])
def test_a_models_token_is_a_setting(name, value):
    assert redacted({name: value, "note": f"on {value}"}) == {name: value, "note": f"on {value}"}


@pytest.mark.parametrize("name", ["pool_token", "slack_token", "token"])
@pytest.mark.parametrize("value", ["hf_abcDEFghiJKLmnoPQR", "xoxb-12-ab", "+abcDEF123/ghi=", "0123456789"])
def test_what_a_service_issues_is_a_secret_under_any_tokens_name(name, value):
    assert redacted({name: value}) == {name: "REDACTED"}


KEYED = """
import subjects

class Model(subjects.Toy):
    def __init__(self, pool_token, api_key):
        super().__init__()
        assert (pool_token, api_key) == ("cls", "plum-pudding")
        self.save_hyperparameters()
"""


def load(arguments):
    with pytest.raises(lockstep.UsageError, match=r"model\.api_key was taken for a secret"):
        lockstep.load(arguments[0])
    return lockstep.load(arguments[0], overrides={"model.api_key": "plum-pudding"}).training


@pytest.mark.slow
def test_no_code_gets_the_mark_in_place_of_a_value(tmp_path):
    (tmp_path / "keyed.py").write_text(KEYED)
    options = *TOY, "model._target_=keyed.Model", "+model.pool_token=cls", "output_dir=run", "resume=true"
    train(*options, "+model.api_key=plum-pudding", "trainer.max_epochs=1", cwd=tmp_path).succeeds()
    stored = checkpoint(tmp_path / "run")
    assert stored["hyper_parameters"] == {"pool_token": "cls"}
    best = "run/checkpoints/best.ckpt"
    train(*options, "+model.api_key=REDACTED", cwd=tmp_path).refuses("model.api_key=VALUE")  # the printed command
    evaluate(f"ckpt_path={best}", "trust=[subjects]", cwd=tmp_path).refuses("model.api_key=VALUE")
    evaluate(f"ckpt_path={best}", "trust=[subjects]", "model.api_key=plum-pudding", cwd=tmp_path).succeeds()

    stored["lockstep"]["config"]["data"]["_target_"] = "keyed.Model"  # `lockstep.load` needs no data
    torch.save(stored, tmp_path / best)
    Job(load, best, cwd=tmp_path).succeeds()


def test_a_run_that_stored_the_mark_for_a_plain_setting_resumes():
    now = {"model": {"pool_token": "cls"}, "data": {"shards": None}}
    same_settings.check("run", now | {"model": {"pool_token": "REDACTED"}}, now, 1)
    with pytest.raises(lockstep.UsageError, match="pool_token"):
        same_settings.check("run", now | {"model": {"pool_token": "mean"}}, now, 1)


@pytest.mark.parametrize(
    ("value", "given", "is_refused"),
    [
        ("[REDACTED]", ["model.note"], False),
        ("[REDACTED]", ["model.other"], True),
        ("REDACTED", ["model"], True),
        ("redis://REDACTED@host", ["model"], True),
    ],
)
def test_the_word_may_be_the_users_own_where_it_was_just_given(value, given, is_refused):
    with pytest.raises(lockstep.UsageError, match=r"model\.note") if is_refused else nullcontext():
        refuse_redacted({"model.note": value}, given)
