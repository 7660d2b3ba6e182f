"""Random Qwen4Exp models as their publishers would write them, and their oracles."""

import copy

import torch
from transformers import AutoConfig
from transformers.models.qwen4_exp import modeling_qwen4_exp as theirs

from .published import E4M3, add_shard, nvfp4_compressed_tensors, nvfp4_modelopt, publish, random_parameter
from .test_mixture_logits import MIXTURE

SEPARATOR = 17
FLASH = MIXTURE | {
    "model_type": "qwen4_exp_text",
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "linear_attention", "full_attention"],
    # A fast theta, so that every pair's axis and a block's position show within a few tokens.
    "rope_parameters": MIXTURE["rope_parameters"] | {"rope_theta": 30.0, "mrope_section": [13, 11, 8]},
    "output_gate_type": "sigmoid",
    "eos_token_id": SEPARATOR,
    "hc_lowrank": 48,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_compress_ratio": 4,
    "indexer_budget": 20,
    "ple_layer_ids": [2],
    "ple_embed_dim": 192,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 3,  # of which the last is shorter
}


def settings_of(config):
    return AutoConfig.for_model(**copy.deepcopy(config), attn_implementation="eager", experts_implementation="eager")


def _table_tensors(weight, parts, kind):
    """By their names within the table's module, and the values that they stand for."""
    shared = {}
    if kind == "bf16":
        by_row, values = {"weight": weight.bfloat16()}, weight.bfloat16().float()
    elif kind == "fp8":
        shared["weight_scale"] = scale = (weight.abs().max() / 448).bfloat16().reshape(1)
        by_row = {"weight": (weight / scale).clamp(-448, 448).to(E4M3)}
        values = by_row["weight"].float() * scale.float()
    else:
        tensors, values = {"nvfp4": nvfp4_modelopt, "packed": nvfp4_compressed_tensors}[kind](weight)
        by_row = {part: tensor for part, tensor in tensors.items() if tensor.dim() == 2}
        [(part, scale)] = [item for item in tensors.items() if item[0].startswith("weight") and item[1].dim() < 2]
        shared = {part: scale} if kind == "nvfp4" else {f"shard_{index}.{part}": scale for index in range(parts)}
    shards = {
        f"shard_{index}.{part}": rows
        for part, tensor in by_row.items()
        for index, rows in enumerate(tensor.chunk(parts))
    }
    return {name: tensor.clone() for name, tensor in (shards | shared).items()}, values


def publish_flash(folder, config=FLASH, layout="bf16", *, table="fp8", constants=True, **publishing):
    """As `publish`. `table` is bf16, fp8, nvfp4 or packed. Stored constants are not those that the config implies."""
    values = publish(folder, config, layout, **publishing)
    [layer] = config["ple_layer_ids"]
    module, settings = f"layers.{layer - 1}.ple.ple_embedding", settings_of(config | ({"seed": 5} if constants else {}))
    state = theirs.Qwen4ExpTextNGramEmbedding(settings, settings.ple_embed_dim, layer - 1).state_dict()
    weight = torch.randn(state.pop("ngram_embedding.weight").shape, generator=torch.Generator().manual_seed(2))
    tensors, weight = _table_tensors(weight, settings.split_ngram_parts, table)
    tensors = {f"ngram_embedding.{name}": tensor for name, tensor in tensors.items()} | (state if constants else {})
    root = "model.language_model" if publishing.get("multimodal") else "model"
    add_shard(folder, "table.safetensors", {f"{root}.{module}.{name}": tensor for name, tensor in tensors.items()})
    return values | {
        f"model.{module}.{name}": value for name, value in (state | {"ngram_embedding.weight": weight}).items()
    }


class FlashMtp(torch.nn.Module):
    """Composed from transformers' layers, under the checkpoint's names."""

    def __init__(self, config):
        super().__init__()
        settings = settings_of(
            config | {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": []}
        )
        hidden = settings.hidden_size
        self.pre_fc_norm_embedding = theirs.Qwen4ExpTextRMSNorm(hidden)
        self.pre_fc_norm_hidden = theirs.Qwen4ExpTextRMSNorm(4 * hidden)
        self.fc_embedding, self.fc_hidden = (torch.nn.Linear(hidden, hidden, bias=False) for _ in range(2))
        self.layers = torch.nn.ModuleList([theirs.Qwen4ExpTextDecoderLayer(settings, 0)])
        self.hyper_connection_mixer = theirs.Qwen4ExpTextGatedResidual(settings, use_combine=False)

    def forward(self, target, next_tokens, streams):
        """The streams that the block leaves, for each position from 0 on."""
        embedded = self.fc_embedding(self.pre_fc_norm_embedding(target.model.embed_tokens(torch.tensor(next_tokens))))
        x = (self.fc_hidden(self.pre_fc_norm_hidden(streams).unflatten(1, (4, -1))) + embedded[:, None]).flatten(1)[
            None
        ]
        angles = target.model.rotary_emb(x, torch.arange(len(streams)).expand(3, 1, -1))
        causal = torch.full((1, 1, len(streams), len(streams)), -torch.inf, dtype=x.dtype).triu(1)
        return self.layers[0](x, position_embeddings=angles, attention_mask=causal)[0]


def publish_flash_mtp(folder, config=FLASH):
    """Adds a shard to the model in `folder`, and returns a state dict for FlashMtp."""
    generator = torch.Generator().manual_seed(1)
    state = {
        name: random_parameter(name.replace("fc_embedding", "fc"), parameter.shape, True, generator).bfloat16()
        for name, parameter in FlashMtp(config).state_dict().items()
    }
    add_shard(folder, "mtp.safetensors", {f"mtp.{name}": tensor for name, tensor in state.items()})
    return state
