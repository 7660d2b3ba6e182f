"""The drafters in plain torch, over whole sequences and with no cache. They compute in the type of their weights."""

import copy

import torch
from torch.nn.functional import linear, pad, silu


class _Reference:
    """`target` is a transformers model."""

    norm_offset = 0

    def __init__(self, target, weights):
        self.target = target
        self.weights = {name: weight.to(target.dtype) for name, weight in weights.items()}

    def run_target(self, tokens):
        return self.target.model(torch.tensor([tokens]), use_cache=False, output_hidden_states=True)

    def embed(self, tokens):
        return self.target.model.embed_tokens(torch.tensor(tokens))

    def linear(self, module, x):
        return linear(x, self.weights[f"{module}.weight"])

    def norm(self, module, x):
        unit = x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return (unit * (self.norm_offset + self.weights[f"{module}.weight"].float())).to(x.dtype)

    def mlp(self, block, x):
        gate, up = self.linear(f"{block}.mlp.gate_proj", x), self.linear(f"{block}.mlp.up_proj", x)
        return self.linear(f"{block}.mlp.down_proj", silu(gate) * up)

    def attend(self, module, queries, x, visible, rotated):
        """`x` has a row for each position from 0 on, and `queries`, as [row, head, size], are those of the last."""
        size, positions = queries.shape[2], torch.arange(len(x))
        keys, values = (self.linear(f"{module}.{name}_proj", x).unflatten(1, (-1, size)) for name in "kv")
        queries = _rotate(self.norm(f"{module}.q_norm", queries), positions[-len(queries) :], rotated)
        keys = _rotate(self.norm(f"{module}.k_norm", keys), positions, rotated)
        keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries.float(), keys.float()) * size**-0.5
        shares = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(x.dtype)
        return torch.einsum("hqk,khd->qhd", shares, values)


def _rotate(x, positions, dimensions):
    angles = positions[:, None, None] * 1e7 ** (-torch.arange(0, dimensions, 2) / dimensions)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second, rest = x[..., : dimensions // 2], x[..., dimensions // 2 : dimensions], x[..., dimensions:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


class Mtp(_Reference):
    norm_offset = 1

    @torch.no_grad()
    def logits(self, known, drafts):
        """A row for each of `drafts`, given those before it."""
        hidden = self.run_target(known[:-1]).last_hidden_state[0]
        for count in range(len(drafts)):
            hidden = torch.cat([hidden, self._block(known[1:] + drafts[:count], hidden)[-1:]])
        return self.target.lm_head(hidden[-len(drafts) :])

    def _block(self, next_tokens, hidden):
        block, rows = "mtp.layers.0", len(hidden)
        embedded = self.norm("mtp.pre_fc_norm_embedding", self.embed(next_tokens))
        x = self.linear("mtp.fc", torch.cat([embedded, self.norm("mtp.pre_fc_norm_hidden", hidden)], 1))
        normed = self.norm(f"{block}.input_layernorm", x)
        queries, gates = self.linear(f"{block}.self_attn.q_proj", normed).view(rows, -1, 512).chunk(2, -1)
        attended = self.attend(f"{block}.self_attn", queries, normed, torch.ones(rows, rows).tril().bool(), 64)
        x = x + self.linear(f"{block}.self_attn.o_proj", (attended * gates.sigmoid()).flatten(1))
        return self.norm("mtp.norm", x + self.mlp(block, self.norm(f"{block}.post_attention_layernorm", x)))


class MixtureMtp(Mtp):
    """Its block is transformers' own."""

    def __init__(self, target, weights):
        super().__init__(target, weights)
        self.layer = copy.deepcopy(target.model.layers[target.config.layer_types.index("full_attention")])
        block = "mtp.layers.0."
        self.layer.load_state_dict({name.removeprefix(block): w for name, w in weights.items() if block in name})

    def _block(self, next_tokens, hidden):
        embedded = self.norm("mtp.pre_fc_norm_embedding", self.embed(next_tokens))
        x = self.linear("mtp.fc", torch.cat([embedded, self.norm("mtp.pre_fc_norm_hidden", hidden)], 1))[None]
        angles = self.target.model.rotary_emb(x, torch.arange(len(hidden)).expand(3, 1, -1))
        causal = torch.full((1, 1, len(hidden), len(hidden)), -torch.inf, dtype=x.dtype).triu(1)
        return self.norm("mtp.norm", self.layer(x, position_embeddings=angles, attention_mask=causal)[0])


def selector_scores(logits, gains):
    return (logits + gains).masked_fill(logits < logits.topk(16).values[:, -1:], -torch.inf)


class DFlash(_Reference):
    """DFlash2 too, if the weights are its."""

    def __init__(self, target, weights, config):
        super().__init__(target, weights)
        self.config = config | config["dflash_config"]

    @torch.no_grad()
    def logits(self, known, drafts):
        """A row for each of `drafts`."""
        return self.target.lm_head(self._hidden(known, len(drafts)))

    @torch.no_grad()
    def selector_gains(self, known, drafts):
        """What the selector adds to those logits, given each draft's predecessor."""
        projected = self.linear("candidate_selector.hidden_projection", self._hidden(known, len(drafts)))
        previous = self.weights["candidate_selector.predecessor_codebook"][[known[-1], *drafts[:-1]]]
        return linear(previous * projected, self.weights["candidate_selector.successor_codebook"])

    def _hidden(self, known, count):
        states = self.run_target(known[:-1]).hidden_states
        taps = torch.cat([states[layer + 1][0] for layer in self.config["target_layer_ids"]], 1)
        context = self.norm("hidden_norm", self.linear("fc", taps))
        x = self.embed([known[-1]] + [self.config["mask_token_id"]] * count)
        for index, layer_type in enumerate(self.config["layer_types"]):
            block = f"layers.{index}"
            normed = self.norm(f"{block}.input_layernorm", x)
            rows = self._convolve(f"{block}.attention_conv", 0, normed, normed)
            rows = self._attention(f"{block}.self_attn", rows, context, layer_type == "sliding_attention")
            x = x + self._convolve(f"{block}.attention_conv", 1, normed, rows)
            normed = self.norm(f"{block}.post_attention_layernorm", x)
            rows = self.mlp(block, self._convolve(f"{block}.mlp_conv", 0, normed, normed))
            x = x + self._convolve(f"{block}.mlp_conv", 1, normed, rows)
        return self.norm("norm", x)[1:]

    def _attention(self, module, rows, context, sliding):
        positions, size = torch.arange(len(context) + len(rows)), self.config["head_dim"]
        distances = positions[len(context) :, None] - positions
        visible = distances.abs() < (self.config["sliding_window"] if sliding else len(positions))
        if self.config.get("is_causal", sliding):
            visible &= distances >= 0
        queries = self.linear(f"{module}.q_proj", rows).unflatten(1, (-1, size))
        attended = self.attend(module, queries, torch.cat([context, rows]), visible, size)
        return self.linear(f"{module}.o_proj", attended.flatten(1))

    def _convolve(self, module, side, normed, x):
        if f"{module}.base_kernel" not in self.weights:
            return x
        dynamic = self.linear(f"{module}.kernel_projection", normed).view(len(x), 2, 2, -1)[:, side]
        taps = self.weights[f"{module}.base_kernel"][side] + dynamic.repeat_interleave(16, -1)
        return taps[:, 0] * x + taps[:, 1] * pad(x[:-1], (0, 0, 1, 0))
