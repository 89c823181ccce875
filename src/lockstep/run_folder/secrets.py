"""Takes passwords, tokens and keys out of the settings that a run stores, logs or prints."""

import os
import re
from collections.abc import Collection, Iterator
from typing import TypeVar, cast

from lockstep import UsageError
from lockstep.run_folder.plain import Config, is_under

Value = TypeVar("Value")

REDACTED = "REDACTED"
SHORTEST_SECRET = 6  # shorter values, such as "1" or "true", would blank out ordinary text

_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|CREDENTIALS?|AUTH|_PWD|_PAT)(_|$)", re.I)
_SECRET_NAME = re.compile(
    r"(token|secret|pass(word|wd|phrase)|credentials?|authorization|(^|[_-])(auth|pwd)"
    r"|(api|access|secret|private|account|licen[cs]e|subscription)[_-]?key(_id)?)$",
    re.I,
)
# Models have tokens too. What a service issues is long and random, and theirs is a word or a mark: cls, [PAD], <|end|>.
_PLAIN_TOKEN = re.compile(r"[^\W\d]{1,12}|[0-9]{1,6}|[<\[(@#|].*\W|\W+", re.DOTALL)
_LOGIN_TOKEN = re.compile(r"(^|(^|[_-])(api|access|auth|bearer|refresh|session|secret|hf|hub)[_-]?)token$", re.I)
_RANDOM_TEXT = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{20}")
# Under some schemes a name alone before the "@" is an account or a container. Elsewhere it is a token.
_LOGIN_IN_URL = re.compile(r"\b(?!(ssh|sftp|abfss?|wasbs?)://[^:@]*@[^@/\s]*+(?!@))(?P<scheme>\w++://)[^/?\s]+@")
_IN_QUERY = re.compile(r"(?<=[?&])(?P<name>[\w.-]+)=(?P<value>[^&#\s'\"]+)")
# Settings inside one value, as in a database's "host=db password=plum".
_NAME = r"(?<![\w-])(?P<name>[\w-]++)['\"]?[ \t]*[:=][ \t]*"
_QUOTED = re.compile(_NAME + r"(?P<quote>['\"])(?P<value>[^\n]+?)(?P=quote)")
_UNQUOTED = re.compile(_NAME + r"(?=(?P<value>(Bearer |Basic )?[^\s'\"&{\[][^\s'\"&}]*))")
_NO_SECRET = re.compile(r"(null|none|true|false|\?\?\?|#.*|\$\{.*|<.*>|)$", re.I)


def redacted(value: Value) -> Value:
    """Return a copy of a config, a command or a text. A secret that is found in one place is taken out of all."""
    secrets = _of_environment() | {text for text in _named_secrets(value) if len(text) >= SHORTEST_SECRET}

    def clean(item: object, name: str) -> object:
        if isinstance(item, dict):
            return {key: inner if key == "_target_" else clean(inner, str(key)) for key, inner in item.items()}
        if isinstance(item, list):
            return [clean(inner, name) for inner in item]
        if isinstance(item, tuple):
            return tuple(clean(inner, name) for inner in item)
        if _is_secret(name, item) or str(item) in secrets:
            return REDACTED
        return _blanked(item, secrets) if isinstance(item, str) else item

    return cast(Value, clean(value, ""))


def redacted_overrides(overrides: list[str]) -> list[str]:
    """The same for KEY=VALUE pairs from a command line, where a value may hold spaces and quotes."""
    parts = [each.partition("=") for each in overrides]
    by_name = [{key.rpartition(".")[2].lstrip("+"): value} for key, _, value in parts]
    cleaned = []
    for (key, equals, _), entry in zip(parts, redacted(by_name), strict=True):
        [value] = entry.values()
        cleaned.append(key + equals + value)
    return cleaned


def refuse_redacted(flat: Config, given: Collection[str]) -> None:
    """No code may get the mark in place of a value: it would build another model, or read other data.

    `given` are the keys whose values the user has just given. There the word may be their own text, unless it stands
    where a secret would, as in a command that a run has printed.
    """
    for key, value in flat.items():
        if REDACTED not in str(value):
            continue
        is_given = any(is_under(key, each) for each in given)
        with_secret = {key.rpartition(".")[2]: str(value).replace(REDACTED, "s3cret")}
        if not is_given or value == REDACTED or redacted(with_secret) != with_secret:
            raise UsageError(
                f"{key} was taken for a secret, so the run stored {REDACTED} in its place. "
                f"Give it again: {key}=VALUE, or null if it is no longer needed. "
                f"`lockstep.load` takes it as overrides={{'{key}': VALUE}}."
            )


def _of_environment() -> set[str]:
    return {text for name, text in os.environ.items() if _SECRET_VARIABLE.search(name) and len(text) >= SHORTEST_SECRET}


def _named_secrets(item: object, name: str = "") -> Iterator[str]:
    if isinstance(item, dict):
        for key, inner in item.items():
            yield from _named_secrets(inner, str(key))
    elif isinstance(item, list | tuple):
        for inner in item:
            yield from _named_secrets(inner, name)
    elif _is_secret(name, item):
        yield str(item)


def _is_secret(name: str, value: object) -> bool:
    """Most names that end in "key", such as `monitor.key`, hold no secret, so there the value decides."""
    is_numeric_password = type(value) is int and "pass" in name.lower()
    if not (isinstance(value, str) or is_numeric_password) or _NO_SECRET.match(str(value)):
        return False
    if name.lower().endswith("key") and _RANDOM_TEXT.search(str(value)):
        return True
    if name.lower().endswith("token") and _PLAIN_TOKEN.fullmatch(str(value)):
        return bool(_LOGIN_TOKEN.search(name)) and len(str(value)) >= SHORTEST_SECRET
    return bool(_SECRET_NAME.search(name))


def _blanked(text: str, secrets: set[str]) -> str:
    """Return the text without the known secrets, and without those in its URLs and NAME=VALUE pairs."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    text = _LOGIN_IN_URL.sub(rf"\g<scheme>{REDACTED}@", text)
    for pattern in (_IN_QUERY, _QUOTED, _UNQUOTED):
        for found in reversed(list(pattern.finditer(text))):
            signed = pattern is _IN_QUERY and found["name"].lower().endswith(("key", "sig", "signature", "token"))
            if signed or _is_secret(found["name"], found["value"]):
                text = text[: found.start("value")] + REDACTED + text[found.end("value") :]
    return text
