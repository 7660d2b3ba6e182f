"""Packing the integer formats and FP8 in groups, seen through the embedding."""

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.operands import Packing

from .compare import assert_within
from .grouped import every_grouped_code, random_grouped
from .weights import embedded, empty_matrix


def check_rows(rig, matrix, weights):
    tokens = np.random.default_rng(0).permutation(weights.shape[0])
    expected = weights.on(rig.device)[tokens].values
    for actual in embedded(rig, matrix, tokens):
        assert_within("embedding [row, column]", actual, expected, 0)


@pytest.mark.parametrize("name", ["FP8_GROUPS", "INT4-128", "INT4-32z", "INT5-64z", "INT6-32z", "INT8-32", "INT8-64z"])
def test_every_code_decodes_under_awkward_scales_and_zeros(rig, name):
    weights = every_grouped_code(name)
    check_rows(rig, weights.pack(rig), weights)


# Each format meets each of its groups and packings, with and without zeros. Most widths end in a short group.
@pytest.mark.parametrize(
    ("name", "packing", "inputs"),
    [
        ("FP8_GROUPS", "BY_ROWS", 4304),
        ("FP8_GROUPS", "BY_ROWS", 80),
        ("INT4-32", "BY_ROWS", 80),
        ("INT4-64z", "BY_ROWS_SIGNED", 4304),
        ("INT4-128", "GPTQ", 576),
        ("INT4-32z", "GPTQ", 208),
        ("INT4-128z", "AWQ", 576),
        ("INT4-64", "AWQ", 16),
        ("INT5-32z", "BY_ROWS", 80),
        ("INT5-64", "BY_ROWS_SIGNED", 4304),
        ("INT5-128", "BY_ROWS", 576),
        ("INT6-32", "BY_ROWS_SIGNED", 4304),
        ("INT6-64", "BY_ROWS", 80),
        ("INT6-128z", "BY_ROWS_SIGNED", 576),
        ("INT8-32", "BY_ROWS_SIGNED", 4304),
        ("INT8-64z", "BY_ROWS", 80),
        ("INT8-128z", "GPTQ", 576),
    ],
)
def test_slabs_of_each_packing_may_start_anywhere(rig, name, packing, inputs):
    weights = random_grouped(name, 155, inputs, bf16_scales=False)
    matrix = empty_matrix(rig, weights.encoding, *weights.shape)

    def record(program):
        for first, end in [(27, 147), (3, 27), (147, 155)]:
            ops.pack(program, weights[first:end].slab(rig, Packing[packing]), matrix, first)
        for first, end in [(1, 3), (0, 1)]:
            ops.pack(program, weights[first:end].slab(rig), matrix, first)

    rig.program(record).run()
    check_rows(rig, matrix, weights)


@pytest.mark.parametrize(("name", "packing"), [("FP8_GROUPS", "BY_ROWS"), ("INT4-32z", "AWQ"), ("INT5-64", "BY_ROWS")])
def test_interleaving_moves_scales_and_zeros_with_their_rows(rig, name, packing):
    weights = random_grouped(name, 176, 208, bf16_scales=False)
    matrix = empty_matrix(rig, weights.encoding, *weights.shape)
    gate, up = (weights[np.arange(176) // 8 % 2 == half] for half in (0, 1))

    def record(program):
        for first, end in [(0, 24), (24, 88)]:
            ops.pack(program, gate[first:end].slab(rig, Packing[packing]), matrix, 2 * first, interleaved=True)
            ops.pack(program, up[first:end].slab(rig, Packing[packing]), matrix, 2 * first + 8, interleaved=True)

    rig.program(record).run()
    check_rows(rig, matrix, weights)


@pytest.mark.parametrize("name", ["INT4-128z", "INT8-32"])
def test_a_table_may_be_in_mapped_memory(rig, name):
    weights = random_grouped(name, 155, 576)
    matrix = empty_matrix(rig, weights.encoding, *weights.shape, mapped=True)
    rig.program(lambda program: ops.pack(program, weights.slab(rig), matrix)).run()
    check_rows(rig, matrix, weights)
