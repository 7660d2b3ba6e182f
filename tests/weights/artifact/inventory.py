"""Which parameters a model has, where they come from, and how the converter stacks them into objects."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from .encoders import NVFP4, can_hold


@dataclass
class Parameter:
    name: str
    shape: tuple
    source: str  # a tensor of the checkpoint; a drafter's starts with its component and a colon
    source_shape: tuple
    take: Callable = lambda tensor: tensor


@dataclass
class Tensor:
    id: str  # its name in version 2
    format: str
    shape: tuple
    parameters: list = field(default_factory=list)


def _whole(name, source, *shape, suffix=".weight"):
    return Parameter(name, shape, source + suffix, shape)


def _row_blocks(folder, rows, source, *rest):
    blocks, first = [], 0
    for leaf, count in rows.items():
        take = lambda tensor, first=first, count=count: tensor[first : first + count]  # noqa: E731
        blocks.append(Parameter(f"{folder}/{leaf}", (count, *rest), source, (sum(rows.values()), *rest), take))
        first += count
    return blocks


class Inventory:
    """`format_of` names the format of each matrix among the parameters."""

    def __init__(self, configs, format_of, *, proposal_rows=None, joined_controls=False):
        self.configs, self.tensors, self.aliases, self.proposal_rows = configs, [], {}, proposal_rows
        self._format_of, self._joined_controls = format_of, joined_controls
        self._hidden, self._tokens = configs["text"]["hidden_size"], configs["text"]["vocab_size"]
        self._text(configs["text"], "model.language_model" if "vision" in configs else "model")
        for name in ("mtp", "vision"):
            if name in configs:
                getattr(self, f"_{name}")(configs[name])
        for name in ("dflash", "dflash2"):
            if name in configs:
                self._drafter(name, configs[name])
        if proposal_rows:
            self._matrix(_whole("proposal/head", "proposal:head", proposal_rows, self._hidden), id="text/draft_head")
        if proposal_rows and proposal_rows != self._tokens:
            tokens = _whole("proposal/token_ids", "proposal:tokens", proposal_rows, suffix="")
            self._plain(tokens, format="int32", id="text/draft_head_token_ids")

    def _plain(self, *parameters, format="bf16", id=None):
        id = (id or parameters[0].name).replace("mtp/layers/0/", "mtp/layer/")
        shape = (sum(parameter.shape[0] for parameter in parameters), *parameters[0].shape[1:])
        self.tensors.append(Tensor(id, format if can_hold(format, shape) else "bf16", shape, list(parameters)))

    def _matrix(self, *parameters, id=None):
        """Stacks them, or if their formats differ, each half of them."""
        formats, half = {self._format_of(parameter.name) for parameter in parameters}, len(parameters) // 2
        if len(formats) > 1:
            self._matrix(*parameters[:half])
            self._matrix(*parameters[half:])
            return
        leaves = "_".join(parameter.name.rpartition("/")[2] for parameter in parameters)
        self._plain(*parameters, format=formats.pop(), id=id or f"{parameters[0].name.rpartition('/')[0]}/{leaves}")
        if self.tensors[-1].format == NVFP4:
            self.tensors += [Tensor(f"{each.name}_projection/input_scale_divisor", "fp32", ()) for each in parameters]

    def _text(self, config, root):
        self._matrix(_whole("text/token_embedding", f"{root}.embed_tokens", self._tokens, self._hidden))
        for index, kind in enumerate(config["layer_types"]):
            self._block(f"text/layers/{index}", f"{root}.layers.{index}", config, kind)
        self._plain(_whole("text/final_norm", f"{root}.norm", self._hidden))
        self._matrix(_whole("text/output_head", "lm_head", self._tokens, self._hidden))

    def _block(self, layer, source, config, kind, gated=True):
        self._plain(_whole(f"{layer}/input_norm", f"{source}.input_layernorm", self._hidden))
        if kind == "linear_attention":
            self._gdn(f"{layer}/gdn", f"{source}.linear_attn", config)
        else:
            self._attention(f"{layer}/attention", f"{source}.self_attn", config, gated)
        self._plain(_whole(f"{layer}/post_attention_norm", f"{source}.post_attention_layernorm", self._hidden))
        if "num_experts" in config:
            self._moe(f"{layer}/moe", f"{source}.mlp", config)
        else:
            gate, up, down = self._mlp(f"{layer}/mlp", f"{source}.mlp", config["intermediate_size"])
            self._matrix(gate, up)
            self._matrix(down)

    def _attention(self, folder, source, config, gated):
        hidden, size = self._hidden, config["head_dim"]
        queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size

        def half(leaf, which):
            def take(tensor):
                return tensor.reshape(-1, 2, size, hidden)[:, which].reshape(queries, hidden)

            name = f"{folder}/{leaf}"
            return Parameter(name, (queries, hidden), f"{source}.q_proj.weight", (2 * queries, hidden), take)

        key, value = (_whole(f"{folder}/{leaf}", f"{source}.{leaf[0]}_proj", keys, hidden) for leaf in ("key", "value"))
        if gated:
            self._matrix(half("query", 0), key, half("gate", 1), value)
        else:
            self._matrix(_whole(f"{folder}/query", f"{source}.q_proj", queries, hidden), key, value)
            self.aliases |= {f"{folder}/context_{leaf}": f"{folder}/{leaf}" for leaf in ("key", "value")}
        for leaf in ("query", "key"):
            self._plain(_whole(f"{folder}/{leaf}_norm", f"{source}.{leaf[0]}_norm", size))
        self._matrix(_whole(f"{folder}/output", f"{source}.o_proj", hidden, queries))

    def _gdn(self, folder, source, config):
        hidden, heads = self._hidden, config["linear_num_value_heads"]
        keys, values = config["linear_num_key_heads"] * 128, heads * 128
        rows, channels = {"query": keys, "key": keys, "value": values}, 2 * keys + values
        z = _whole(f"{folder}/z", f"{source}.in_proj_z", values, hidden)
        self._matrix(*_row_blocks(folder, rows, f"{source}.in_proj_qkv.weight", hidden), z)
        a, b = (_whole(f"{folder}/{x}_projection", f"{source}.in_proj_{x}", heads, hidden) for x in "ab")
        if self._joined_controls:
            self._plain(a, b, id=f"{folder}/a_b_projection")
        else:
            self._plain(a)
            self._plain(b)
        taps = f"{source}.conv1d.weight", (channels, 1, 4), lambda tensor: tensor[:, 0].T
        self._plain(Parameter(f"{folder}/convolution", (4, channels), *taps))
        for leaf in ("A_log", "dt_bias"):
            self._plain(_whole(f"{folder}/{leaf.lower()}", f"{source}.{leaf}", heads, suffix=""), format="fp32")
        self._plain(_whole(f"{folder}/norm", f"{source}.norm", 128))
        self._matrix(_whole(f"{folder}/output", f"{source}.out_proj", hidden, values))

    def _mlp(self, folder, source, width):
        shapes = {"gate": (width, self._hidden), "up": (width, self._hidden), "down": (self._hidden, width)}
        return [_whole(f"{folder}/{leaf}", f"{source}.{leaf}_proj", *shape) for leaf, shape in shapes.items()]

    def _moe(self, folder, source, config):
        count, width = config["num_experts"], config["moe_intermediate_size"]
        router = _whole(f"{folder}/router", f"{source}.gate", count, self._hidden)
        score = _whole(f"{folder}/shared_score", f"{source}.shared_expert_gate", 1, self._hidden)
        self._plain(router, score, id=f"{folder}/router_shared_gate")
        experts = [self._mlp(f"{folder}/experts/{e}", f"{source}.experts.{e}", width) for e in range(count)]
        shared = self._mlp(f"{folder}/shared", f"{source}.shared_expert", config["shared_expert_intermediate_size"])
        for name, mlps in (("routed", experts), ("shared", [shared])):
            self._matrix(*(half for mlp in mlps for half in mlp[:2]), id=f"{folder}/{name}_gate_up")
            self._matrix(*(mlp[2] for mlp in mlps), id=f"{folder}/{name}_down")

    def _mtp(self, _):
        self._matrix(_whole("mtp/input_projection", "mtp.fc", self._hidden, 2 * self._hidden))
        for leaf in ("embedding", "hidden"):
            self._plain(_whole(f"mtp/{leaf}_norm", f"mtp.pre_fc_norm_{leaf}", self._hidden))
        self._block("mtp/layers/0", "mtp.layers.0", self.configs["text"], "full_attention")
        self._plain(_whole("mtp/final_norm", "mtp.norm", self._hidden))

    def _vision(self, config):
        root, width, inner = "model.visual", config["hidden_size"], config["intermediate_size"]

        def bias(name, source, rows):
            self._plain(_whole(f"vision/{name}_bias", f"{root}.{source}", rows, suffix=".bias"))

        def linear(name, source, rows, columns):
            self._matrix(_whole(f"vision/{name}", f"{root}.{source}", rows, columns))
            bias(name, source, rows)

        def norm(name, source):
            for leaf in ("weight", "bias"):
                parameter = _whole(f"vision/{name}_{leaf}", f"{root}.{source}", width, suffix=f".{leaf}")
                self._plain(parameter, id=f"vision/{name}/{leaf}")

        patch = (3, config["temporal_patch_size"], config["patch_size"], config["patch_size"])
        kernel = f"{root}.patch_embed.proj.weight", (width, *patch), lambda tensor: tensor.reshape(width, -1)
        self._matrix(Parameter("vision/patch_embedding", (width, math.prod(patch)), *kernel))
        bias("patch_embedding", "patch_embed.proj", width)
        self._plain(_whole("vision/position_embedding", f"{root}.pos_embed", config["num_position_embeddings"], width))
        for index in range(config["depth"]):
            layer, block = f"layers/{index}", f"blocks.{index}"
            folder, qkv, thirds = f"vision/{layer}/attention", f"{root}.{block}.attn.qkv", ("query", "key", "value")
            self._matrix(*_row_blocks(folder, dict.fromkeys(thirds, width), f"{qkv}.weight", width), id=f"{folder}/qkv")
            biases = _row_blocks(folder, {f"{third}_bias": width for third in thirds}, f"{qkv}.bias")
            self._plain(*biases, id=f"{folder}/qkv_bias")
            linear(f"{layer}/attention/output", f"{block}.attn.proj", width, width)
            linear(f"{layer}/mlp/fc1", f"{block}.mlp.linear_fc1", inner, width)
            linear(f"{layer}/mlp/fc2", f"{block}.mlp.linear_fc2", width, inner)
            for name in ("norm1", "norm2"):
                norm(f"{layer}/{name}", f"{block}.{name}")
        merged = width * config["spatial_merge_size"] ** 2
        norm("merger/norm", "merger.norm")
        linear("merger/fc1", "merger.linear_fc1", merged, merged)
        linear("merger/fc2", "merger.linear_fc2", self._hidden, merged)

    def _drafter(self, kind, config):
        hidden, own = self._hidden, config["dflash_config"]

        def dotted(name, *shape, suffix=".weight"):
            self._plain(_whole(f"{kind}/{name}", f"{kind}:{name.replace('/', '.')}", *shape, suffix=suffix))

        self._matrix(_whole(f"{kind}/feature_projection", f"{kind}:fc", hidden, len(own["target_layer_ids"]) * hidden))
        self._plain(_whole(f"{kind}/context_norm", f"{kind}:hidden_norm", hidden))
        self._plain(_whole(f"{kind}/final_norm", f"{kind}:norm", hidden))
        for index, layer_type in enumerate(config["layer_types"]):
            self._block(f"{kind}/layers/{index}", f"{kind}:layers.{index}", config, layer_type, gated=False)
            for name in ("attention", "mlp") if kind == "dflash2" else ():
                dotted(f"layers/{index}/{name}_conv/base_kernel", 2, 2, hidden, suffix="")
                dotted(f"layers/{index}/{name}_conv/kernel_projection", hidden // 4, hidden)
        if kind == "dflash2":
            dotted("candidate_selector/hidden_projection", own["selector_rank"], hidden)
            for name in ("predecessor", "successor"):
                dotted(f"candidate_selector/{name}_codebook", self._tokens, own["selector_rank"], suffix="")
