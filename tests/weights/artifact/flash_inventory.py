"""The parameters of Flash-Next's artifact, and how its converter stacks them into objects."""

from . import recipes
from .encoders import BLOCK_FP8, NF4, NVFP4, Q4, Q8
from .inventory import Inventory, Parameter, Tensor, _row_blocks, _whole

FORMATS = recipes.formats(
    ("^proposal", Q4),
    ("^mtp.*experts", BLOCK_FP8),
    ("experts", NVFP4),
    ("^text.*(gdn/|attention/(query|output))", Q8),
    ("", "bf16"),
)


def flash_config(*sizes, **more):
    config = recipes.text_config(*sizes, num_experts=0)
    kinds = [kind.replace("full", "indexed") for kind in config["layer_types"]]
    names = {"architectures": ["Qwen4ExpForCausalLM"], "model_type": "qwen4_exp_text", "layer_types": kinds}
    indexer = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_compress_ratio": 4}
    ngrams = {"ple_layer_ids": [1], "ngram_size": 3, "heads_per_ngram": 8, "ple_conv_kernel_size": 4}
    others = {"ple_conv_dilation": 3, "hc_count": 4, "output_gate_type": "sigmoid", "norm_topk_prob": True}
    return config | names | indexer | ngrams | others | more


def official():
    experts = {"num_experts": 512, "num_experts_per_tok": 10}
    experts |= {"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640}
    table = {"ple_embed_dim": 2560, "split_ngram_parts": 128, "ple_shard_shape": [2500012, 160], "eos_token_id": 248044}
    text = flash_config(2560, 48, (24, 2), (16, 48), hc_lowrank=320, indexer_budget=2048, **experts, **table)
    vision = recipes.vision_config() | {"model_type": "qwen4_exp_vision"}
    configs = {"text": text, "mtp": {"architectures": ["Qwen4ExpMTP"]}, "vision": vision}
    return FlashInventory(configs, FORMATS, proposal_rows=248320, joined_controls=True)


class FlashInventory(Inventory):
    def _text(self, config, root):
        self._matrix(_whole("text/token_embedding", f"{root}.embed_tokens", self._tokens, self._hidden))
        for index, kind in enumerate(config["layer_types"]):
            if index in config["ple_layer_ids"]:
                self._ngrams(f"text/layers/{index}/ple", f"{root}.layers.{index}.ple", config)
            self._block(f"text/layers/{index}", f"{root}.layers.{index}", config, kind)
        self._connection("text/final_hc", f"{root}.hyper_connection_mixer", injects=False)
        self._matrix(_whole("text/output_head", "lm_head", self._tokens, self._hidden))

    def _mtp(self, _):
        for leaf, width in {"embedding": self._hidden, "hidden": 4 * self._hidden}.items():
            self._matrix(_whole(f"mtp/fc_{leaf}", f"mtp.fc_{leaf}", self._hidden, self._hidden))
            self._plain(_whole(f"mtp/pre_fc_{leaf}_norm", f"mtp.pre_fc_norm_{leaf}", width))
        self._block("mtp/layers/0", "mtp.layers.0", self.configs["text"], "indexed_attention")
        self._connection("mtp/final_hc", "mtp.hyper_connection_mixer", injects=False)
        self.aliases |= {f"mtp/{leaf}": f"text/{leaf}" for leaf in ("token_embedding", "output_head")}

    def _block(self, layer, source, config, kind):
        self._connection(f"{layer}/attention_hc", f"{source}.attn_hyper_connection")
        if kind == "linear_attention":
            self._gdn(f"{layer}/gdn", f"{source}.linear_attn", config)
        else:
            self._indexed_attention(f"{layer}/attention", f"{source}.self_attn", config)
        self._connection(f"{layer}/moe_hc", f"{source}.mlp_hyper_connection")
        self._moe(f"{layer}/moe", f"{source}.mlp", config)

    def _connection(self, folder, source, injects=True):
        wide, rank = 4 * self._hidden, self.configs["text"]["hc_lowrank"]
        inject = [_whole(f"{folder}/inject", f"{source}.block_inject_weight", 4, wide)] * injects
        self._plain(_whole(f"{folder}/norm", f"{source}.hc_norm", wide))
        self._plain(_whole(f"{folder}/down", f"{source}.input_mix_weight_down", rank, wide), *inject)
        self._plain(_whole(f"{folder}/up", f"{source}.input_mix_weight_up", wide, rank))

    def _indexed_attention(self, folder, source, config):
        hidden, size = self._hidden, config["head_dim"]
        queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size

        def half(leaf, which):
            take = lambda tensor: tensor.reshape(-1, 2, size, hidden)[:, which].reshape(queries, hidden)  # noqa: E731
            name = f"{folder}/{leaf}"
            return Parameter(name, (queries, hidden), f"{source}.q_proj.weight", (2 * queries, hidden), take)

        wide = [half("query", 0), half("output_gate", 1)]
        narrow = [_whole(f"{folder}/{leaf}", f"{source}.{leaf[0]}_proj", keys, hidden) for leaf in ("key", "value")]
        rows = {"index_query": 512, "index_key": 128}
        narrow += _row_blocks(folder, rows, f"{source}.indexer.index_qk_proj.weight", hidden)
        for group in [[*narrow[::-1], *wide]] if folder.startswith("mtp") else [wide, narrow]:  # MTP's in any order
            self._matrix(*group)
        for leaf in ("query", "key"):
            self._plain(_whole(f"{folder}/{leaf}_norm", f"{source}.{leaf[0]}_norm", size))
            self._plain(_whole(f"{folder}/index_{leaf}_norm", f"{source}.indexer.{leaf[0]}_layernorm", 128))
        self._matrix(_whole(f"{folder}/output", f"{source}.o_proj", hidden, queries))

    def _moe(self, folder, source, config):
        hidden, count, width = self._hidden, config["num_experts"], config["moe_intermediate_size"]
        router = _whole(f"{folder}/router", f"{source}.gate", count, hidden)
        score = _whole(f"{folder}/shared_score", f"{source}.shared_expert_gate", 1, hidden)
        *shared, down = self._mlp(
            f"{folder}/shared", f"{source}.shared_expert", config["shared_expert_intermediate_size"]
        )
        self._plain(router, score, *shared)
        self._plain(down)
        for bank, leaves, shape in [("gate_up", ("gate", "up"), (width, hidden)), ("down", ("down",), (hidden, width))]:
            name, whole = f"{source}.experts.{bank}_proj", (count, len(leaves) * shape[0], shape[1])
            parameters = [
                Parameter(f"{folder}/experts/{leaf}", shape, name, whole, _piece(expert * len(leaves) + index, shape))
                for expert in range(count)
                for index, leaf in enumerate(leaves)
            ]
            if name == "mtp.layers.0.mlp.experts.down_proj":  # a bank may as well be bound whole
                parameters = [Parameter(f"{folder}/experts/down", whole, name, whole)]
            self.tensors.append(Tensor(f"{folder}/{bank}", self._format_of(parameters[0].name), whole, parameters))

    def _ngrams(self, folder, source, config):
        wide, inputs = 4 * self._hidden, config["ple_embed_dim"]
        key = _whole(f"{folder}/key", f"{source}.key_proj", wide, inputs)
        self._plain(key, _whole(f"{folder}/value", f"{source}.value_proj", self._hidden, inputs))
        for leaf in ("key", "query", "conv"):
            self._plain(_whole(f"{folder}/norm_{leaf}", f"{source}.norm_{leaf}", wide))
        taps = f"{source}.conv1d.weight", (wide, 1, 4), lambda tensor: tensor[:, 0].T
        self._plain(Parameter(f"{folder}/convolution", (4, wide), *taps))
        shards, shape = config["split_ngram_parts"], tuple(config["ple_shard_shape"])
        table = f"{source}.ple_embedding.ngram_embedding.weight", (shards * shape[0], shape[1])
        for index in range(shards):
            shard = Parameter(f"{folder}/table", shape, *table, _piece(index, shape))
            self._plain(shard, format=NF4, id=f"{folder}/table/{index}")


def _piece(index, shape):
    return lambda tensor: tensor.reshape(-1, *shape)[index]
