"""Prompts to fixed-length token ids, over any transformers tokenizer."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from t2i_tokenizers.errors import DataError, why_not_loaded
from t2i_tokenizers.pretrained import fetch_json, locate

# Only scripts that put spaces between words count: in Chinese, a mark between letters is a quote.
_LETTER = "[0-9A-Za-z\u00c0-\u052f]"
_APOSTROPHE = re.compile(f"(?<={_LETTER})['’](?={_LETTER})")
_QUOTED = re.compile("""'[^']*'|"[^"]*"|‘[^‘’]*’|“[^“”]*”""")


class PromptTokenizer:
    """Turns prompts into `(input_ids, attention_mask)`, both int64 and of one fixed length.

    The body is cut and padded to `max_length`. The prefix and suffix then go round it, so a row
    holds `prefix_length + max_length + suffix_length` ids.

    Args:
        tokenizer: A hub name, a folder, a transformers tokenizer, or "byt5" (needs no files).
        max_length: Length of the body, special tokens included.
        prefix: Text before the body, such as the start of a chat template.
        suffix: Text after the padded body.
        spell_quotes: Tokenize quoted spans one character at a time, as LongCat-Image does.
        add_special_tokens: Put the tokenizer's own start and end tokens round the prompt.
    """

    def __init__(
        self,
        tokenizer: Any,
        max_length: int = 77,
        *,
        prefix: str = "",
        suffix: str = "",
        spell_quotes: bool = False,
        add_special_tokens: bool = True,
    ) -> None:
        is_name = isinstance(tokenizer, str | os.PathLike)
        self.tokenizer = _load(os.fspath(tokenizer)) if is_name else tokenizer
        self.max_length = max_length
        self.spell_quotes = spell_quotes
        self._prefix, self._suffix = self._encode([prefix, suffix])
        self._start, self._end = self._special_tokens() if add_special_tokens else ([], [])
        self._room = max_length - len(self._start) - len(self._end)
        if self._room < 1:
            raise DataError(f"max_length={max_length} leaves no room for a prompt. Raise it.")
        candidates = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        self._pad = next(token for token in candidates if token is not None)

    @property
    def prefix_length(self) -> int:
        return len(self._prefix)

    @property
    def suffix_length(self) -> int:
        return len(self._suffix)

    def __call__(self, prompts: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
        if isinstance(prompts, str):
            raise TypeError("Pass a list of prompts, not one string.")
        start, stop = self.prefix_length, self.prefix_length + self.max_length
        ids = np.full((len(prompts), stop + self.suffix_length), self._pad, np.int64)
        mask = np.ones_like(ids)
        ids[:, :start], ids[:, stop:], mask[:, start:stop] = self._prefix, self._suffix, 0
        cut_left = self.tokenizer.truncation_side == "left"
        for row, body in enumerate(self._bodies(prompts)):
            kept = body[-self._room :] if cut_left else body[: self._room]
            tokens = [*self._start, *kept, *self._end]
            first = stop - len(tokens) if self.tokenizer.padding_side == "left" else start
            ids[row, first : first + len(tokens)] = tokens
            mask[row, first : first + len(tokens)] = 1
        return torch.from_numpy(ids), torch.from_numpy(mask)

    def overflow(self, prompts: Sequence[str]) -> list[int]:
        """How many tokens each prompt loses to `max_length`."""
        return [max(0, length - self.max_length) for length in self.lengths(prompts)]

    def lengths(self, prompts: Sequence[str]) -> list[int]:
        """How many tokens each prompt has before it is cut, with the special ones."""
        return [len(body) + self.max_length - self._room for body in self._bodies(prompts)]

    def _bodies(self, prompts: Sequence[str]) -> list[list[int]]:
        pieces = [list(_spell(prompt)) if self.spell_quotes else [prompt] for prompt in prompts]
        encoded = iter(self._encode(list(chain.from_iterable(pieces))))
        return [list(chain.from_iterable(islice(encoded, len(own)))) for own in pieces]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, **options)["input_ids"]

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text, found by trying it on one."""
        (bare,) = self._encode(["a"])
        whole = self.tokenizer("a")["input_ids"]
        at = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
        return whole[:at], whole[at + len(bare) :]


def _spell(prompt: str) -> Iterator[str]:
    """The prompt in pieces: plain runs whole, quoted spans a character at a time."""
    done = 0
    for span in _QUOTED.finditer(_APOSTROPHE.sub("_", prompt)):
        yield prompt[done : span.start()]
        yield from prompt[span.start() : span.end()]
        done = span.end()
    yield prompt[done:]


def _load(name: str) -> Any:
    import transformers

    if name == "byt5":
        return transformers.ByT5Tokenizer()
    try:
        root, subfolder = (name, "") if os.path.isdir(name) else locate(name)
        kind = transformers.AutoTokenizer
        if subfolder:  # of a pipeline, with no model's config.json for AutoTokenizer to go by
            config = fetch_json(root, f"{subfolder}/tokenizer_config.json")
            kind = getattr(transformers, config.get("tokenizer_class", ""), kind)
        return kind.from_pretrained(root, subfolder=subfolder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise DataError(
            f'Cannot load the tokenizer "{name}": {why_not_loaded(name, error)}. Give a hub name, '
            'a folder written by save_pretrained, or "byt5".'
        ) from error
