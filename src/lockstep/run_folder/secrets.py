"""Takes passwords, tokens and keys out of whatever a run stores, logs or prints."""

import os
import re
from collections.abc import Iterator
from typing import Any

REDACTED = "REDACTED"
SHORTEST_SECRET = 6  # shorter values, such as "1" or "true", would blank out ordinary text

_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|CREDENTIALS?|AUTH|_PWD|_PAT)(_|$)", re.I)
_SECRET_NAME = re.compile(
    r"(token|secret|pass(word|wd|phrase)|credentials?|authorization|(^|[_-])(auth|pwd)"
    r"|(api|access|secret|private|account|licen[cs]e|subscription)[_-]?key(_id)?)$",
    re.I,
)
# A tokenizer's special tokens are settings of the model.
_SPECIAL_TOKEN = re.compile(
    r"(^|_)(pad|padding|bos|eos|sos|eot|unk|unknown|oov|sep|cls|class|mask|start|end|stop|blank|special|image"
    r"|placeholder|initializer|per)_token$",
    re.I,
)
_RANDOM_TEXT = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{20}")
# Under some schemes a name alone before the "@" is an account or a container. Elsewhere it is a token.
_LOGIN_IN_URL = re.compile(r"\b(?!(ssh|sftp|abfss?|wasbs?)://[^:@]*@[^@/\s]*+(?!@))(?P<scheme>\w++://)[^/?\s]+@")
_IN_QUERY = re.compile(r"(?<=[?&])(?P<name>[\w.-]+)=(?P<value>[^&#\s'\"]+)")
_NAME = r"(?<![\w-])(?P<name>[\w-]++)['\"]?[ \t]*"
_IN_CODE = re.compile(_NAME + r"(:[ \w|]+=|[:=])[ \t]*(?P<quote>['\"])(?P<value>[^\n]+?)(?P=quote)")
_IN_SETTINGS = re.compile(_NAME + r"[:=][ \t]*(?=(?P<value>(Bearer |Basic )?[^\s'\"&{\[][^\s'\"&}]*))")
_NO_SECRET = re.compile(r"(null|none|true|false|\?\?\?|#.*|\$\{.*|<.*>|)$", re.I)


def redacted(value: Any) -> Any:
    """A copy of a config, a command or a text. A secret that is found in one place is taken out of all of them."""
    secrets = _of_environment() | {text for text in _named_secrets(value) if len(text) >= SHORTEST_SECRET}

    def clean(item: Any, name: str) -> Any:
        if isinstance(item, dict):
            return {key: inner if key == "_target_" else clean(inner, str(key)) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return (list if isinstance(item, list) else tuple)(clean(inner, name) for inner in item)
        if _is_secret(name, item) or str(item) in secrets:
            return REDACTED
        return _blanked(item, secrets, (_IN_CODE, _IN_SETTINGS)) if isinstance(item, str) else item

    return clean(value, "")


def redacted_overrides(overrides: list[str]) -> list[str]:
    """Each is KEY=VALUE from a command line, where the value may hold spaces and quotes."""
    parts = [each.partition("=") for each in overrides]
    values = redacted([{key.rpartition(".")[2].lstrip("+"): value} for key, _, value in parts])
    return ["".join((key, equals, *value.values())) for (key, equals, _), value in zip(parts, values, strict=True)]


def redacted_file(name: str, text: str) -> str:
    """A file, or its diff. In Python only a quoted value is a secret: `token = words[0]` is code."""
    return _blanked(text, _of_environment(), (_IN_CODE,) if name.endswith(".py") else (_IN_CODE, _IN_SETTINGS))


def _of_environment() -> set[str]:
    return {text for name, text in os.environ.items() if _SECRET_VARIABLE.search(name) and len(text) >= SHORTEST_SECRET}


def _named_secrets(item: Any, name: str = "") -> Iterator[str]:
    if isinstance(item, dict):
        for key, inner in item.items():
            yield from _named_secrets(inner, str(key))
    elif isinstance(item, list | tuple):
        for inner in item:
            yield from _named_secrets(inner, name)
    elif _is_secret(name, item):
        yield str(item)


def _is_secret(name: str, value: Any) -> bool:
    """Most names that end in "key", such as `monitor.key`, hold no secret, so there the value decides."""
    if not (isinstance(value, str) or (type(value) is int and "pass" in name.lower())) or _NO_SECRET.match(str(value)):
        return False
    if name.lower().endswith("key") and _RANDOM_TEXT.search(str(value)):
        return True
    return bool(_SECRET_NAME.search(name)) and not _SPECIAL_TOKEN.search(name)


def _blanked(text: str, secrets: set[str], assignments: tuple[re.Pattern, ...]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    text = _LOGIN_IN_URL.sub(rf"\g<scheme>{REDACTED}@", text)
    for pattern in (_IN_QUERY, *assignments):
        for found in reversed(list(pattern.finditer(text))):
            signed = pattern is _IN_QUERY and found["name"].lower().endswith(("key", "sig", "signature"))
            if signed or _is_secret(found["name"], found["value"]):
                text = text[: found.start("value")] + REDACTED + text[found.end("value") :]
    return text
