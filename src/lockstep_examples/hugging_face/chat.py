"""Turns prompts and answers into tokens by a chat template, and tokens into answers."""

import base64
import json
import lzma
import re
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lockstep import UsageError
from lockstep_examples.hugging_face.base_model import CHOOSE_A_MODEL, cause_of

IGNORED = -100  # the label of a token that is not learnt
# For a tokenizer that has none. It is exported too, so every model is asked with `apply_chat_template`.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ 'Answer: ' + message.content + eos_token }}"
    "{% else %}{{ 'Question: ' + message.content + '\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Answer:{% endif %}"
)
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_PROBE = "Zq9probe"  # an answer that is easy to find in what a template makes of it
_TEXTS_AT_ONCE = 1000  # the tokenizer's own records of a text are a hundred times its size


class Example(NamedTuple):
    prompt: np.ndarray  # with the template's tokens, up to where the answer begins
    answer: np.ndarray  # with the token that ends the turn; empty if the row has no answer


class LearningBatch(TypedDict):
    input_ids: Tensor  # each prompt with its answer
    attention_mask: Tensor
    labels: Tensor


class AnsweringBatch(TypedDict):
    prompt_ids: Tensor  # the prompts alone
    prompt_mask: Tensor


def fetch_tokenizer(name: str) -> str:
    """Return the tokenizer of a model on the hub or in a folder, packed into the text that `Chat` takes."""
    from transformers import AutoTokenizer

    advice = "Save the tokenizer into the model's folder too, with tokenizer.save_pretrained(FOLDER)."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub and the tokenizers library share no narrower type
        raise UsageError(f"Cannot get the tokenizer of {name} ({cause_of(error)}). {advice}") from error
    # Without any tokenizer files, transformers makes one that knows its special tokens and a space at most.
    words = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys() - set(tokenizer.all_special_tokens)
    if len(words) < 2:
        raise UsageError(f"{name} has no tokenizer files, so every word would be unknown. {advice}")
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token is None:
        raise UsageError(f"The tokenizer of {name} has no tokenizer.json or no eos_token. {CHOOSE_A_MODEL}")
    if tokenizer.chat_template:
        # Some templates write the date, and a run that is resumed on a later day must get the same tokens.
        template = _TODAY.sub(lambda call: json.dumps(date.today().strftime(call[2])), tokenizer.get_chat_template())
    elif tokenizer.encode("a")[0] == tokenizer.bos_token_id:
        template = "{{ bos_token }}" + PLAIN_TEMPLATE
    else:
        template = PLAIN_TEMPLATE
    parts = {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "special_tokens": tokenizer.special_tokens_map,
        "template": template,
        "max_length": tokenizer.model_max_length,
    }
    return base64.urlsafe_b64encode(lzma.compress(json.dumps(parts).encode())).decode()


class Chat:
    """A tokenizer and its chat template.

    `packed` may come from a stranger's checkpoint. It names no class and no file, and transformers renders the
    template in Jinja's sandbox.
    """

    def __init__(self, packed: str) -> None:
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast

        parts = json.loads(lzma.decompress(base64.urlsafe_b64decode(packed)))
        backend = Tokenizer.from_str(parts["tokenizer"])
        backend.no_padding()
        backend.no_truncation()
        special = {name: str(token) for name, token in parts["special_tokens"].items() if name in _SPECIAL_TOKENS}
        special.setdefault("pad_token", special["eos_token"])
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend,
            chat_template=str(parts["template"]),
            model_max_length=int(parts["max_length"]),
            padding_side="left",
            **special,
        )
        self.pad_id: int = self.tokenizer.pad_token_id

        # What the template writes around an answer, such as "" and "<|im_end|>\n".
        opening = self._render("?")
        before, _, after = self._render("?", _PROBE).partition(_PROBE)
        self._before_answer = before.removeprefix(opening) if before.startswith(opening) else ""
        markers = [at for at, token in backend.get_added_tokens_decoder().items() if token.special]
        closing = [token for token in self._tokens([after])[0].tolist() if token in markers]
        # The tokens at which an answer ends. The first of them ends a turn in training.
        self.end_ids: list[int] = list(dict.fromkeys([*closing[:1], self.tokenizer.eos_token_id]))

    def encode(self, prompts: Sequence[str], answers: Sequence[str]) -> list[Example]:
        """Tokenize pairs. A prompt gets the tokens that it has when the model is asked, whatever answer follows."""
        openings = [self._render(prompt) for prompt in prompts]
        rests = [self._before_answer + answer for answer in answers]
        wholes = self._tokens([opening + rest for opening, rest in zip(openings, rests, strict=True)])
        examples = []
        for prompt, whole, rest, answer in zip(self._tokens(openings), wholes, rests, answers, strict=True):
            if not answer:
                tokens = prompt[:0]
            elif np.array_equal(whole[: len(prompt)], prompt):
                # Alone, the answer would count as the start of a text, where some tokenizers add a space.
                tokens = np.append(whole[len(prompt) :], self.end_ids[0])
            else:  # the prompt's last token has merged with the answer's first
                tokens = np.append(self._tokens([rest])[0], self.end_ids[0])
            examples.append(Example(prompt, tokens.astype(np.int32)))
        return examples

    def for_learning(self, examples: Sequence[Example]) -> LearningBatch:
        """Return each prompt with its answer, padded at the end. Only the answer has labels."""
        rows = [np.concatenate(example) for example in examples]
        labels = [np.concatenate([np.full_like(prompt, IGNORED), answer]) for prompt, answer in examples]
        return {
            "input_ids": _padded(rows, self.pad_id, "right"),
            "attention_mask": _padded([np.ones_like(row) for row in rows], 0, "right"),
            "labels": _padded(labels, IGNORED, "right"),
        }

    def for_answering(self, examples: Sequence[Example]) -> AnsweringBatch:
        """Return the prompts alone, padded at the start, so that all answers begin in one column."""
        rows = [example.prompt for example in examples]
        return {
            "prompt_ids": _padded(rows, self.pad_id, "left"),
            "prompt_mask": _padded([np.ones_like(row) for row in rows], 0, "left"),
        }

    def decode(self, generated: Tensor) -> list[str]:
        """Return each row's text, up to the end of its turn."""
        texts = []
        for row in generated.tolist():
            end = next((at for at, token in enumerate(row) if token in self.end_ids), len(row))
            text = self.tokenizer.backend_tokenizer.decode(row[:end], skip_special_tokens=True)
            texts.append(text.removeprefix(self._before_answer).strip())
        return texts

    def _render(self, prompt: str, answer: str | None = None) -> str:
        messages = [{"role": "user", "content": prompt}]
        if answer is not None:
            messages.append({"role": "assistant", "content": answer})
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=answer is None)
        except Exception as error:  # a template can fail in any way
            raise UsageError(
                f"The tokenizer's chat template fails on a user's turn and its answer ({cause_of(error)}). "
                "Correct or delete chat_template.jinja in the model's folder."
            ) from error
        return str(text)

    def _tokens(self, texts: list[str]) -> list[np.ndarray]:
        """Tokenize without adding special tokens, since the template has written them already."""
        rows = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            part = texts[start : start + _TEXTS_AT_ONCE]
            encoded = self.tokenizer.backend_tokenizer.encode_batch_fast(part, add_special_tokens=False)
            rows += [np.array(each.ids, np.int32) for each in encoded]
        return rows


def _padded(rows: Sequence[np.ndarray], value: int, side: str) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.int64) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)
