"""YaRN's frequencies and attention factor are those of transformers."""

import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ninfer.errors import RequestError
from ninfer.models.config import Config
from ninfer.models.rope import max_positions, rope_of, with_yarn

NATIVE = {"rope_theta": 1e7, "partial_rotary_factor": 0.25}
YARN = NATIVE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262_144}


def config_with(rope, positions=262_144):
    return Config({"rope_parameters": rope, "max_position_embeddings": positions})


def assert_as_in_transformers(config, rope, positions):
    theirs = LlamaConfig(head_dim=256, rope_parameters=dict(rope), max_position_embeddings=positions)
    frequencies, scale = ROPE_INIT_FUNCTIONS["yarn"](theirs, "cpu")
    ours = rope_of(config, 256)
    np.testing.assert_array_max_ulp(ours.frequencies, frequencies.numpy(), 2)  # the two libraries' powers differ
    assert ours.scale == pytest.approx(scale, rel=1e-12)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"factor": 2.5, "partial_rotary_factor": 1.0, "rope_theta": 1e4, "original_max_position_embeddings": 4096},
        {"beta_fast": 16, "beta_slow": 2, "truncate": False},
        {"attention_factor": 1.5},
        {"mscale": 1.0, "mscale_all_dim": 0.7},
        {"factor": None},
        {"original_max_position_embeddings": 4},
    ],
    ids=str,
)
def test_yarn_from_a_config(change):
    assert_as_in_transformers(config_with(YARN | change, 786_432), YARN | change, 786_432)


@pytest.mark.parametrize(
    "config",
    [config_with(NATIVE), config_with(YARN | {"factor": 8, "attention_factor": 2}, 1 << 21)],
    ids=["plain", "yarn"],
)
def test_the_flag_stretches_the_original_context(config):
    assert_as_in_transformers(with_yarn(config, 4), YARN, 1 << 20)
    assert max_positions(with_yarn(config, 4)) == 1 << 20


def test_the_limit_is_the_stretched_one_whichever_the_config_gives():
    assert max_positions(config_with(YARN)) == max_positions(config_with(YARN, 1 << 20)) == 1 << 20
    assert max_positions(config_with(NATIVE)) == 262_144
    assert max_positions(with_yarn(config_with(NATIVE), 1e308)) == 1 << 24


def test_the_flag_is_refused_beside_other_scaling():
    with pytest.raises(RequestError, match="--yarn-factor cannot be combined with this model's linear"):
        with_yarn(config_with({"type": "linear", "factor": 2}), 2)
