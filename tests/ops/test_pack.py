"""Packing, seen through the embedding, which reads a matrix back."""

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.operands import Format

from .compare import FP32_ROUNDING, assert_within
from .weights import EXACT_FORMATS, embedded, empty_matrix, every_code, random_weights

formats = pytest.mark.parametrize("format", EXACT_FORMATS, ids=lambda format: format.name)


def check_rows(rig, matrix, tokens, expected, rounding=FP32_ROUNDING, padding=0):
    for actual in embedded(rig, matrix, tokens, padding):
        assert_within("embedding [row, column]", actual, expected, rounding * abs(expected))


@pytest.mark.parametrize("format", [Format.FP8, Format.NVFP4], ids=lambda format: format.name)
def test_every_code_and_scale_decodes_exactly(rig, format):
    weights = every_code(format)
    check_rows(rig, weights.pack(rig), np.arange(weights.shape[0]), weights.values, rounding=0)


@formats
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 16), (300, 576), (4129, 48), (40, 5120)])
def test_embed_reads_each_tokens_row(rig, rng, format, outputs, inputs):
    weights = random_weights(format, outputs, inputs)
    tokens = np.array([0, outputs - 1, *rng.integers(outputs, size=35)])
    check_rows(rig, weights.pack(rig), tokens, weights.values[tokens], 2 * FP32_ROUNDING, padding=3)


@formats
def test_slabs_may_come_in_any_size_and_order(rig, format):
    weights = random_weights(format, 301, 208)
    matrix = empty_matrix(rig, format, *weights.shape)

    def record(program):
        for first, end in [(131, 300), (0, 1), (300, 301), (8, 131), (1, 8)]:
            ops.pack(program, weights[first:end].slab(rig), matrix, first)

    rig.program(record).run()
    check_rows(rig, matrix, np.arange(301), weights.values, 2 * FP32_ROUNDING)


@formats
def test_interleaving_alternates_runs_of_eight_rows(rig, format):
    gate, up = (random_weights(format, 88, 80, seed) for seed in (0, 1))
    matrix = empty_matrix(rig, format, 176, 80)

    def record(program):
        for first, end in [(0, 24), (24, 88)]:
            ops.pack(program, gate[first:end].slab(rig), matrix, 2 * first, interleaved=True)
            ops.pack(program, up[first:end].slab(rig), matrix, 2 * first + 8, interleaved=True)

    rig.program(record).run()
    expected = np.stack([half.values.reshape(11, 8, 80) for half in (gate, up)], axis=1).reshape(176, 80)
    check_rows(rig, matrix, np.arange(176), expected, 2 * FP32_ROUNDING)


def test_a_table_may_be_in_mapped_memory(rig):
    weights = random_weights(Format.BF16, 300, 576)
    matrix = empty_matrix(rig, Format.BF16, *weights.shape, mapped=True)
    rig.program(lambda program: ops.pack(program, weights.slab(rig), matrix)).run()
    check_rows(rig, matrix, np.arange(300), weights.values, 2 * FP32_ROUNDING)


@pytest.mark.large
def test_rows_past_4_gib_are_reached(rig):
    outputs, inputs = 420_000, 5120
    weights = random_weights(Format.BF16, 40, inputs)
    matrix = empty_matrix(rig, Format.BF16, outputs, inputs)
    rig.program(lambda program: ops.pack(program, weights.slab(rig), matrix, outputs - 40)).run()
    check_rows(rig, matrix, np.arange(outputs - 40, outputs), weights.values, 2 * FP32_ROUNDING)
