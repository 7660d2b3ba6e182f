"""From an artifact's logical parameters to the tensors of the checkpoint that it was made from."""

import re
from collections.abc import Iterable

from .configs import DRAFTERS

Members = tuple[str, ...]

# Tensors that an artifact splits by rows: the folder of the pieces, the pieces in order, and the whole's logical name.
_SPLIT = [
    (r"(text|mtp)/.*/attention", ("query", "gate"), "query"),
    (r"(text|mtp)/.*/attention", ("query", "output_gate"), "query"),
    (r"(text|mtp)/.*/attention", ("index_query", "index_key"), "index"),
    (r".*/moe/experts", ("gate", "up"), "gate_up"),
    (r".*/gdn", ("query", "key", "value"), "qkv"),
    (r"vision/.*/attention", ("query", "key", "value"), "qkv"),
    (r"vision/.*/attention", ("query_bias", "key_bias", "value_bias"), "qkv_bias"),
]
_ALIASES = re.compile(r".*/attention/context_(key|value)|mtp/(token_embedding|output_head)")

_CONNECTION = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_FINAL_CONNECTION = {f"final_hc/{own}": f"hyper_connection_mixer.{name}" for own, name in _CONNECTION.items()}
_LAYER = {
    "input_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attention/query": "self_attn.q_proj",
    "attention/key": "self_attn.k_proj",
    "attention/value": "self_attn.v_proj",
    "attention/output": "self_attn.o_proj",
    "attention/query_norm": "self_attn.q_norm",
    "attention/key_norm": "self_attn.k_norm",
    "attention/index": "self_attn.indexer.index_qk_proj",
    "attention/index_query_norm": "self_attn.indexer.q_layernorm",
    "attention/index_key_norm": "self_attn.indexer.k_layernorm",
    "gdn/qkv": "linear_attn.in_proj_qkv",
    "gdn/z": "linear_attn.in_proj_z",
    "gdn/a_projection": "linear_attn.in_proj_a",
    "gdn/b_projection": "linear_attn.in_proj_b",
    "gdn/convolution": "linear_attn.conv1d",
    "gdn/a_log": "linear_attn.A_log",
    "gdn/dt_bias": "linear_attn.dt_bias",
    "gdn/norm": "linear_attn.norm",
    "gdn/output": "linear_attn.out_proj",
    "moe/router": "mlp.gate",
    "moe/shared_score": "mlp.shared_expert_gate",
    "moe/experts/gate_up": "mlp.experts.gate_up_proj",
    "moe/experts/down": "mlp.experts.down_proj",
    **{f"attention_hc/{own}": f"attn_hyper_connection.{name}" for own, name in _CONNECTION.items()},
    **{f"moe_hc/{own}": f"mlp_hyper_connection.{name}" for own, name in _CONNECTION.items()},
    "ple/key": "ple.key_proj",
    "ple/value": "ple.value_proj",
    "ple/convolution": "ple.conv1d",
    "ple/table": "ple.ple_embedding.ngram_embedding",
}
_MLP = re.compile(r"(?:mlp|moe/(shared|experts/\d+))/(gate|up|down)")
_VISION_LAYER = {
    "attention/qkv": "attn.qkv",
    "attention/output": "attn.proj",
    "mlp/fc1": "mlp.linear_fc1",
    "mlp/fc2": "mlp.linear_fc2",
}
_DRAFTER = {"feature_projection": "fc", "context_norm": "hidden_norm", "final_norm": "norm"}
_OUTSIDE_LAYERS = {
    "text": {"token_embedding": "embed_tokens", "final_norm": "norm", **_FINAL_CONNECTION},
    "mtp": {
        "input_projection": "fc",
        "embedding_norm": "pre_fc_norm_embedding",
        "hidden_norm": "pre_fc_norm_hidden",
        "final_norm": "norm",
        "pre_fc_embedding_norm": "pre_fc_norm_embedding",
        "pre_fc_hidden_norm": "pre_fc_norm_hidden",
        **_FINAL_CONNECTION,
    },
    "vision": {
        "patch_embedding": "patch_embed.proj",
        "position_embedding": "pos_embed",
        "merger/fc1": "merger.linear_fc1",
        "merger/fc2": "merger.linear_fc2",
    },
    **dict.fromkeys(DRAFTERS, _DRAFTER),
}
_WITHOUT_SUFFIX = ("A_log", "dt_bias", "base_kernel", "_codebook", "experts.gate_up_proj", "experts.down_proj")


def published_names(parameters: Iterable[str], components: Iterable[str], *, multimodal: bool) -> dict[str, Members]:
    """Each tensor that these components' parameters stand for, and those parameters, in the order of their rows."""
    wanted = set(components)
    names = {name: None for name in parameters if name.partition("/")[0] in wanted and not _ALIASES.fullmatch(name)}
    tensors: dict[str, Members] = {}
    for name in names:
        folder, _, leaf = name.rpartition("/")
        members: Members = (name,)
        for folders, pieces, whole in _SPLIT:
            if leaf in pieces and re.fullmatch(folders, folder) and all(f"{folder}/{one}" in names for one in pieces):
                name, members = f"{folder}/{whole}", tuple(f"{folder}/{one}" for one in pieces)
        tensors[_published(name, multimodal)] = members
    return tensors


def _published(parameter: str, multimodal: bool) -> str:
    """A name that is in no table keeps its words, with dots between."""
    if parameter == "text/output_head":
        return "lm_head.weight"
    component, _, name = parameter.partition("/")
    roots = {"text": "model.language_model." if multimodal else "model.", "vision": "model.visual.", "mtp": "mtp."}
    suffix = ".weight"
    if component == "vision" and (named := re.fullmatch(r"(.*)_(weight|bias)", name)):
        name, suffix = named[1], f".{named[2]}"

    if not (layer := re.fullmatch(r"layers/(\d+)/(.*)", name)):
        name = _OUTSIDE_LAYERS[component].get(name, name)
    elif component == "vision":
        name = f"blocks.{layer[1]}.{_VISION_LAYER.get(layer[2], layer[2])}"
    elif mlp := _MLP.fullmatch(layer[2]):
        owner = {None: "", "shared": "shared_expert."}.get(mlp[1], f"{mlp[1]}.")
        name = f"layers.{layer[1]}.mlp.{owner}{mlp[2]}_proj"
    else:
        name = f"layers.{layer[1]}.{_LAYER.get(layer[2], layer[2])}"
    return roots.get(component, "") + name.replace("/", ".") + ("" if name.endswith(_WITHOUT_SUFFIX) else suffix)
