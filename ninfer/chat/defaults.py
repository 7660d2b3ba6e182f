"""What a model's makers recommend: how to sample in each mode, and which tokens end a reply."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..engine.request import Sampling
from ..errors import ModelError, RequestError
from .checkpoint import TextFiles
from .request import ChatOptions

# From the model cards. generation_config.json has room for one mode only, and for no presence penalty.
_QWEN_THINKING = ChatOptions(temperature=1.0, top_p=0.95, top_k=20)
_QWEN_DIRECT = ChatOptions(temperature=0.7, top_p=0.8, top_k=20, presence_penalty=1.5)
_SMALL_QWEN_DIRECT = ChatOptions(temperature=1.0, top_p=1.0, top_k=20, presence_penalty=2.0)
_WIDEST_SMALL_QWEN = 2048  # Qwen3.5-2B

_COLDEST = 1e-5  # dividing logits by less could overflow, and the draw is the best token anyway


class ModelDefaults:
    def __init__(self, config: Mapping[str, Any], files: TextFiles) -> None:
        text_config = config.get("text_config") or config
        if not isinstance(text_config, Mapping):
            raise ModelError("config.json: text_config must be an object")
        self._thinking, self._direct = _presets(text_config, files)
        end_of_turn = files.tokenizer.id_of(files.special_tokens.get("eos_token", ""))
        declared = [end_of_turn, *(place.get("eos_token_id") for place in (files.generation, config, text_config))]
        tokens = [token for entry in declared for token in (entry if isinstance(entry, list) else [entry])]
        if odd := [token for token in tokens if token is not None and type(token) is not int]:
            raise ModelError(f"eos_token_id in the model's configs must be whole numbers, not {odd[0]!r:.40}")
        self.stop_tokens = frozenset(token for token in tokens if token is not None)

    def sampling(self, options: ChatOptions, *, thinking: bool) -> Sampling:
        chosen = options.over(self._thinking if thinking else self._direct)
        temperature = 1.0 if chosen.temperature is None else chosen.temperature
        return Sampling(
            temperature=temperature if temperature >= _COLDEST else 0.0,
            top_k=max(chosen.top_k or 0, 0),
            top_p=1.0 if chosen.top_p is None else chosen.top_p,
            min_p=chosen.min_p or 0.0,
            presence_penalty=chosen.presence_penalty or 0.0,
            frequency_penalty=chosen.frequency_penalty or 0.0,
            seed=secrets.randbits(64) if chosen.seed is None else chosen.seed % 2**64,
            repetition_penalty=chosen.repetition_penalty or 1.0,
            logit_bias=chosen.logit_bias or None,
        )


def _presets(config: Mapping[str, Any], files: TextFiles) -> tuple[ChatOptions, ChatOptions]:
    """The defaults with thinking, and without."""
    own = _generation_defaults(files.generation)
    family = str(config.get("model_type"))
    if family.startswith("qwen4_exp"):
        return own.over(_QWEN_THINKING), _QWEN_DIRECT
    if family.startswith("qwen3_5"):
        thinking = own.over(_QWEN_THINKING)
        dense = "moe" not in family
        # 3.5, 3.6 and 3.8 share one config. Their templates differ: preserve_thinking arrived with 3.6.
        if dense and "preserve_thinking" in (files.template or ""):
            return thinking, _QWEN_DIRECT
        small = dense and config.get("hidden_size", 0) in range(_WIDEST_SMALL_QWEN + 1)
        return replace(thinking, presence_penalty=1.5), _SMALL_QWEN_DIRECT if small else _QWEN_DIRECT
    if own.temperature is None and not files.generation.get("do_sample"):
        own = replace(own, temperature=0.0)  # as in transformers
    return own, replace(_QWEN_DIRECT, presence_penalty=None) if family == "qwen3" else own


def _generation_defaults(generation: Mapping[str, Any]) -> ChatOptions:
    try:
        names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        return ChatOptions(**{name: generation.get(name) for name in names})
    except RequestError as error:
        raise ModelError(f"generation_config.json is invalid: {error}") from None
