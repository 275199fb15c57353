"""A pipeline's text, through its own `encode_prompt`."""

import hashlib
import re
import sys
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from t2i_tokenizers.encoder import Encoder, Inputs, computing_in, weights_digest
from t2i_tokenizers.errors import DataError, gist, require
from t2i_tokenizers.families import EMBEDS, FAMILIES, MASK, check_references
from t2i_tokenizers.lazy import import_diffusers
from t2i_tokenizers.pixels import to_bytes
from t2i_tokenizers.pretrained import fetch_json, load_pretrained

_TEXT_PART = re.compile(r"(text_encoder|tokenizer)(_\d)?|(text_)?processor")
# These are as in sampling, where `__call__` has other defaults than `encode_prompt`.
_AS_IN_SAMPLING = (
    *("max_sequence_length", "clean_caption"),
    *("complex_human_instruction", "text_encoder_out_layers"),
)


class PipelineText(Encoder):
    """`index` is the pipeline's model_index.json. Unless `loaded`, its parts load on first use."""

    takes: tuple[str, ...] = ("prompts",)

    def __init__(
        self,
        name: str,
        class_name: str,
        index: Mapping[str, Any],
        loaded: Any,
        dtype: torch.dtype,
        max_length: int | None,
    ) -> None:
        self.name, self.family, self._index, self._dtype = name, class_name, index, dtype
        self._class: Any = getattr(import_diffusers(name), class_name, None)
        if self._class is None:
            raise DataError(f"{name} needs a diffusers that has {class_name}. Upgrade it.")
        self._traits, self._device = FAMILIES[class_name], torch.device("cpu")
        self.takes = ("prompts", "references") if self._traits.shown_at else ("prompts",)
        masks = [MASK] * self._traits.is_padded_to_longest
        self.gives = tuple(dict.fromkeys(filter(None, [*self._traits.returns, *masks])))
        self._max_length, self._arguments = max_length, self._sampling_arguments(max_length)
        if loaded is not None:
            self.pipeline = self._assembled({n: getattr(loaded, n) for n in self._text_parts})

    @cached_property
    def pipeline(self) -> Any:
        """With no denoiser and no VAE."""
        pipeline = self._assembled({name: self._load(name) for name in self._text_parts})
        for model in _models(pipeline):
            model.to(self._device)
        return pipeline

    @cached_property
    def signature(self) -> tuple[object, ...]:
        tokenizers = (getattr(self.pipeline, n) for n in self._text_parts if "tokenizer" in n)
        return (
            self._class.__name__,
            [weights_digest(model, _activation(model)) for model in _models(self.pipeline)],
            [_tokenizer_digest(each) for each in tokenizers if each is not None],
            (self._arguments, self._max_length, self._index.get("force_zeros_for_empty_prompt")),
        )

    def describe(self) -> dict[str, Any]:
        varies = self._traits.is_padded_to_longest or self._traits.shown_at
        length = None if varies else self._encoded([""])[EMBEDS].shape[1]
        own = {"kind": "text_encoder", "name": self.name, "arguments": self._arguments}
        return {
            "digest": super().describe()["digest"],
            "length": length,
            "family": self.family,
            **own,
        }

    def check_references(self, fewest: int, most: int) -> None:
        check_references(self.family, fewest, most)

    def to(self, device: torch.device) -> None:
        self._device = device
        vars(self).pop("_null", None)
        for model in _models(self.pipeline) if "pipeline" in vars(self) else ():
            model.to(device)

    def encode(self, batch: Inputs) -> dict[str, torch.Tensor]:
        if self._traits.shown_at:
            return self._encoded_with_references(batch["prompts"], batch.get("references", []))
        outputs = self._encoded(batch["prompts"])
        if self._traits.returns_null and "text_dropped" in batch and "" in batch["prompts"]:
            for key, value in outputs.items():
                is_dropped = (
                    batch["text_dropped"].to(value.device).view(-1, *[1] * (value.ndim - 1))
                )
                outputs[key] = torch.where(is_dropped, self._null[key], value)
        return outputs

    @cached_property
    def _null(self) -> dict[str, torch.Tensor]:
        return self._encoded([""], guided=True)

    def _encoded_with_references(
        self, prompts: Sequence[str], references: Sequence[torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """One record at a time, as these pipelines must. A dropped prompt sees the images too."""
        assert self._traits.shown_at is not None
        self.check_references(len(references), len(references))
        pixels, rows = [to_bytes(own).permute(0, 2, 3, 1).cpu().numpy() for own in references], []
        for row, prompt in enumerate(prompts):
            images = [
                self.pipeline.image_processor.resize(
                    Image.fromarray(own[row]), *self._traits.shown_at(*own.shape[1:3])
                )
                for own in pixels
            ]
            image = images[0] if len(self._traits.references) == 1 else images or None
            rows.append(self._encoded([self._within_length(prompt)], image=image))
        return {key: pad_sequence([row[key][0] for row in rows], True) for key in rows[0]}

    def _within_length(self, prompt: str) -> str:
        """LongCat's edit pipeline raises where it means to cut a prompt."""
        split = getattr(sys.modules[self._class.__module__], "split_quotation", None)

        def length(characters: int) -> int:
            assert split is not None
            parts = (
                own
                for text, is_quoted in split(prompt[:characters])
                for own in (text if is_quoted else [text])
            )
            return sum(
                len(self.pipeline.tokenizer(own, add_special_tokens=False).input_ids)
                for own in parts
            )

        if split is None or length(len(prompt)) <= (most := self.pipeline.tokenizer_max_length):
            return prompt
        return prompt[: bisect_right(range(len(prompt)), most, key=length) - 1]

    def _encoded(
        self, prompts: Sequence[str], guided: bool = False, image: Any = None
    ) -> dict[str, torch.Tensor]:
        model = _models(self.pipeline)[0]
        given = {"image": image} if self._traits.shown_at else {}
        given |= {"device": model.device, "do_classifier_free_guidance": guided}
        given |= {"num_images_per_prompt": 1, "prompt_2": None, "prompt_3": None}
        accepted = signature(self._class.encode_prompt).parameters
        arguments = {name: value for name, value in given.items() if name in accepted}
        with computing_in(model.dtype, model):  # a copy of the list, since Z-Image writes into it
            values = self.pipeline.encode_prompt(list(prompts), **arguments, **self._arguments)
        keys = self._traits.returns_null if guided else self._traits.returns
        outputs = {key: value for key, value in zip(keys, values, strict=False) if key}
        if isinstance(rows := outputs[EMBEDS], list):
            outputs[EMBEDS] = pad_sequence(rows, batch_first=True)
            outputs[MASK] = pad_sequence([row.new_ones(len(row)) for row in rows], True).long()
        elif MASK in outputs and outputs[MASK] is None:  # nothing is padded
            outputs[MASK] = rows.new_ones(rows.shape[:2], dtype=torch.int64)
        return outputs

    @property
    def _text_parts(self) -> list[str]:
        return [name for name in signature(self._class).parameters if _TEXT_PART.fullmatch(name)]

    def _sampling_arguments(self, max_length: int | None) -> dict[str, Any]:
        accepted = signature(self._class.encode_prompt).parameters
        defaults = signature(self._class.__call__).parameters
        arguments = {name: defaults[name].default for name in _AS_IN_SAMPLING if name in accepted}
        if arguments.get("clean_caption"):  # without these, sampling does not clean either
            arguments["clean_caption"] = bool(find_spec("bs4") and find_spec("ftfy"))
        if max_length and "max_sequence_length" in arguments:
            arguments["max_sequence_length"] = max_length
        return arguments

    def _assembled(self, parts: Mapping[str, Any]) -> Any:
        arguments: dict[str, Any] = {}
        for name, parameter in signature(self._class).parameters.items():
            if isinstance(parameter.default, bool):
                arguments[name] = self._index.get(name, parameter.default)
            else:
                arguments[name] = parts.get(name)
        arguments |= {
            n: False for n in ("requires_safety_checker", "add_watermarker") if n in arguments
        }
        pipeline = self._class(**arguments)
        if not _models(pipeline):
            raise DataError(f"{self.name} has no text encoder. Give it one, or encode only images.")
        for model in _models(pipeline):
            model.eval().requires_grad_(False)
        if "text_encoder_3" in parts and parts["text_encoder_3"] is None:
            # SD3 then puts zeros in T5's place, and asks its denoiser for their width.
            width = fetch_json(self.name, "transformer/config.json").get(
                "joint_attention_dim", 4096
            )
            vars(pipeline)["transformer"] = SimpleNamespace(
                config=SimpleNamespace(joint_attention_dim=width)
            )
        if self._max_length and "max_sequence_length" not in self._arguments:
            if hasattr(pipeline, "tokenizer_max_length"):
                pipeline.tokenizer_max_length = self._max_length
            else:
                own = (pipeline.tokenizer or pipeline.tokenizer_2).model_max_length
                require(self._max_length == own, "max_length", self._max_length, f"CLIP's {own}")
        return pipeline

    def _load(self, part: str) -> Any:
        import transformers

        library, class_name = self._index.get(part) or (None, None)
        if class_name is None:
            return None
        kind = getattr(transformers, class_name, None) if library == "transformers" else None
        if kind is None:
            raise DataError(
                f"{self.name}: its {part} is {library}.{class_name}, which is no class of this "
                "transformers. Upgrade that, or load the pipeline yourself and pass the object."
            )
        if "text_encoder" in part:
            return load_pretrained(kind, self.name, [part], self._dtype)
        try:
            return kind.from_pretrained(self.name, subfolder=part)
        except (OSError, ValueError) as error:
            raise DataError(f"{self.name}: cannot load its {part} ({gist(error)}).") from error


def _models(pipeline: Any) -> list[Any]:
    names = (name for name in vars(pipeline) if _TEXT_PART.fullmatch(name) and "encoder" in name)
    return [model for name in sorted(names) if (model := getattr(pipeline, name)) is not None]


def _activation(model: Any) -> object:
    """Of what a config says, the one thing that the weights' shapes do not show."""
    return getattr(model.config, "hidden_act", None)


def _tokenizer_digest(given: Any) -> str:
    tokenizer = getattr(given, "tokenizer", given)  # FLUX.2's is a processor
    settings = (given.chat_template, tokenizer.model_max_length, tokenizer.pad_token)
    return hashlib.sha256(
        repr((sorted(tokenizer.get_vocab().items()), settings)).encode()
    ).hexdigest()
