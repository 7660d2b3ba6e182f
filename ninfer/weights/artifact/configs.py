"""An artifact's flattened configs, in the form that the models' own config.json has."""

from typing import Any

from ...errors import ModelError
from .directory import Directory

DRAFTERS = ("dflash2", "dflash")  # the better one first

# What the published drafters' configs say and an artifact's may leave out.
_DRAFTER_DEFAULTS: dict[str, dict[str, Any]] = {"dflash": {}, "dflash2": {"is_causal": False, "block_size": 8}}


def model_config(directory: Directory) -> dict[str, Any]:
    text = _checked(directory, "text")
    if isinstance(rope := text.get("rope_parameters"), dict):
        text["rope_parameters"] = {"rope_type": "default", "mrope_interleaved": True} | rope
    if isinstance(layers := text.get("ple_layer_ids"), list):  # an artifact counts them from 0
        text["ple_layer_ids"] = [layer + 1 if type(layer) is int else layer for layer in layers]
    if "mtp" in directory.components:
        text.setdefault("mtp_num_hidden_layers", 1)
    if "vision" not in directory.components:
        return text
    vision = {"in_channels": 3, "out_hidden_size": text.get("hidden_size")} | directory.components["vision"].config
    architectures = text.pop("architectures", None)
    return {
        "architectures": [
            str(name).replace("ForCausalLM", "ForConditionalGeneration")
            for name in (architectures if isinstance(architectures, list) else [])
        ],
        "model_type": str(text.get("model_type")).removesuffix("_text"),
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
        "text_config": text,
        "vision_config": vision,
    }


def drafter_config(directory: Directory, kind: str) -> dict[str, Any]:
    text = directory.components["text"].config
    shared = {key: text.get(key) for key in ("hidden_size", "vocab_size")}
    shared["num_target_layers"] = text.get("num_hidden_layers")
    return shared | _DRAFTER_DEFAULTS[kind] | _checked(directory, kind)


def _checked(directory: Directory, component: str) -> dict[str, Any]:
    """The number of layers is the one size that is used before any tensor has confirmed it."""
    config = directory.components[component].config
    layer_types = config.get("layer_types")
    if not isinstance(layer_types, list) or config.get("num_hidden_layers") != len(layer_types):
        raise ModelError(f"layer_types in the artifact's {component} config must list each of its num_hidden_layers")
    return dict(config)
