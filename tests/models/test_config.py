import pytest

from ninfer.backend.operands import Format
from ninfer.errors import ModelError
from ninfer.weights.random_model import RandomCheckpoint

from .building import build

CHECKPOINT = RandomCheckpoint.named("tiny")
TEXT = CHECKPOINT.config()["text_config"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "unknown architecture 'mamba'; NInfer runs qwen3_5"),
        ({"model_type": "qwen3_next"}, "unknown architecture"),
        ({"attention_bias": True}, "attention_bias = true is not supported"),
        ({"model_type": "llama", "mlp_bias": True}, "mlp_bias"),
        ({"model_type": "qwen3", "use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ({"layer_types": ["full_attention"]}, "must list 4 layers"),
        ({"head_dim": 96}, "head_dim = 96 is not supported; it must be 64 or 128 or 256"),
        ({"linear_key_head_dim": 64}, "linear_key_head_dim"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, 'rope_type = "dynamic"'),
        ({"rope_parameters": {"rope_type": "yarn"}}, "has no factor"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": "4"}}, "factor must be a positive number"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4, "rope_theta": 1}}, "rope_theta above 1"),
        ({"rope_parameters": {"partial_rotary_factor": 2}}, "rotates 512 of 256"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"hidden_size": "64"}, "hidden_size must be a positive integer"),
        ({"hidden_size": 72}, "multiple of 16"),
        ({"num_attention_heads": 3, "num_key_value_heads": 2}, "must be a multiple of num_key_value_heads"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(change, message):
    with pytest.raises(ModelError, match=message):
        build(TEXT | change, CHECKPOINT)


def test_a_tied_head_is_resident_once():
    (_, apart), (tied, shared) = (build(TEXT | {"tie_word_embeddings": tie}, CHECKPOINT) for tie in (False, True))
    assert tied.head is tied.embedding
    assert apart.arena.nbytes - shared.arena.nbytes >= 248320 * 64 * 2


def test_quantizing_spares_the_gates_the_embedding_and_the_head():
    model, _ = build(TEXT, CHECKPOINT, Format.NVFP4)
    delta, mlp = model.layers[:2]
    assert [(matrix.format, matrix.outputs) for matrix in delta.project] == [(Format.NVFP4, 8192), (Format.BF16, 32)]
    assert {mlp.project[0].format, mlp.out.format, delta.out.format} == {Format.NVFP4}
    assert {model.embedding.format, model.head.format} == {Format.BF16}
