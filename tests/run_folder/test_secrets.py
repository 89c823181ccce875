import re

import pytest

from lockstep.run_folder.secrets import redacted, redacted_file, redacted_overrides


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
    typed = ["-m", f"+data.{name}=open sesame", "data.copy=x/open sesame", f"+model={{rows:2,{name}:plum}}"]
    assert redacted_overrides(typed) == [re.sub("open sesame|plum", "REDACTED", each) for each in typed]
    assert redacted_file("a.yaml", f"+  {name}: plum  # mine\n") == f"+  {name}: REDACTED  # mine\n"
    assert redacted_file("a.py", f'{name}: str = "plum"') == f'{name}: str = "REDACTED"'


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
    code = "token = words[0]\ndef f(password: str): ...\nkey = os.environ['API_KEY']\n"
    assert redacted_file("a.py", code) == code
    assert redacted_file("a.yaml", "api_key: ${oc.env:KEY}\n") == "api_key: ${oc.env:KEY}\n"
