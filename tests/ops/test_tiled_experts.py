"""The CPU's kernels for experts in a GPU's layout. The tests write the pleas themselves, so they need no GPU."""

import contextlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ninfer.backend.device import Device
from ninfer.backend.expert_host import ExpertHost
from ninfer.backend.memory import BF16, Arena
from ninfer.backend.operands import Expert, Format, Matrix

from .compare import assert_poisoned, assert_same_bits, assert_within, poison
from .experts import Bank
from .grouped import every_grouped_code, random_grouped
from .offload import COMPUTED, await_true, new_mailbox, plea_of
from .reference import normal
from .rig import Rig
from .tiled_layout import encoding_of, tiled
from .weights import EXACT_FORMATS, Weights, every_code, random_weights

UNGROUPED = [format.name for format in EXACT_FORMATS]
INTEGERS = ["INT4-32", "INT4-64z", "INT4-128", "INT5-32z", "INT5-64", "INT6-32", "INT6-128z", "INT8-32z", "INT8-128"]
FORMATS = [*UNGROUPED, "FP8_GROUPS", *INTEGERS]
AVX512_FLAGS = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}


def random_matrix(name, outputs, inputs, seed=0):
    if name in UNGROUPED:
        return random_weights(Format[name], outputs, inputs, seed)
    return random_grouped(name, outputs, inputs, seed, bf16_scales=False)


def awkward_matrix(name):
    """256 by 256, with every code under every kind of scale and zero."""
    if name == "BF16":
        return replace(random_matrix(name, 256, 256), row_scales=np.ones(256, np.float32))
    weights = every_code(Format[name]) if name in UNGROUPED else every_grouped_code(name)
    return weights[np.arange(256) % weights.shape[0]]


class Experts(Bank):
    """Pairs of matrices, with the reference of a Bank, which their host computes."""

    def __init__(self, matrices):
        self.matrices = matrices
        self._gate_up, self._down = ([weights.values for weights in each] for each in zip(*matrices, strict=True))

    @classmethod
    def random(cls, count, width, hidden, formats):
        names = formats.split("/")
        shapes = (names[0], 2 * hidden, width), (names[-1], width, hidden)
        return cls([[random_matrix(*shape, seed) for shape in shapes] for seed in range(count)])

    def _place(self, rig):
        """Returns what they are like, and their homes."""
        arena, matrices = Arena(rig.device), []
        for weights in self.matrices[0]:
            data = arena.reserve(tiled(weights).shape, np.uint8)
            matrices.append(Matrix(data, encoding_of(weights), *weights.shape))
        gap = poison(matrices[1].data.offset - matrices[0].data.nbytes, np.uint8)
        homes = [rig.input(np.concatenate([tiled(gate_up), gap, tiled(down)])) for gate_up, down in self.matrices]
        return Expert(*matrices), np.array([[home.address for home in homes]], np.uint64)

    def compute(self, rig, portable, x, factors, choices, threads=3):
        """The results [row, rank, column]. A choice of -1 is no miss."""
        (rows, chosen), count = choices.shape, len(self.matrices)
        like, homes = self._place(rig)
        mailbox = new_mailbox(rig, rows, SimpleNamespace(chosen=chosen, width=x.shape[1]))
        mailbox.x.host_array()[:], mailbox.factors.host_array()[:] = x, factors
        by_pair = np.pad(choices, [(0, 0), (0, 1)], constant_values=-1).ravel()
        plea, first, missed = plea_of(mailbox), 0, np.unique(by_pair[by_pair >= 0]).tolist()
        for index, expert in enumerate(missed):
            pairs = np.flatnonzero(by_pair == expert)
            mailbox.pairs.host_array()[first : first + len(pairs)] = pairs
            plea.misses[index] = {"expert": expert, "first": first, "count": len(pairs)}
            first += len(pairs)

        tables = homes, np.zeros(homes.shape, np.uint8)
        with ExpertHost(
            rig.device, mailbox, [like], count, chosen, *tables, threads, tiled=True, portable=portable
        ) as host:
            plea.miss_count = len(missed)
            host.wake()
            await_true(lambda: all(miss.verdict == COMPUTED for miss in plea.misses[0 : len(missed)]))
        results = mailbox.results.host_array().copy()
        assert_poisoned("the other pairs' results", results[by_pair < 0])
        return results.reshape(rows, chosen + 1, -1)[:, :chosen]

    def check(self, rig, portable, x, factors, choices, threads=3):
        __tracebackhide__ = True
        results = self.compute(rig, portable, x, factors, choices, threads)
        for expert in np.unique(choices[choices >= 0]):
            rows, ranks = np.nonzero(choices == expert)
            expected, allowed = self.apply(expert, x[rows].astype(np.float64) * factors[rows, None])
            assert_within(f"expert {expert} [its row, column]", results[rows, ranks], expected, allowed)
        return results


def random_rows(rng, rows, width):
    sizes = 2 ** rng.uniform(-20, 20, rows)
    return normal(rng, rows, width, deviation=sizes[:, None]), (1 / sizes).astype(np.float32)


def choices_with_counts(rng, counts):
    """Expert e has rank e in counts[e] of the rows."""
    ranks = [rng.permutation(max(counts)) < count for count in counts]
    return np.where(np.transpose(ranks), np.arange(len(counts)), -1)


@pytest.fixture
def cpu():
    with contextlib.closing(Device("cpu", processors=1)) as device:
        rig = Rig(device)
        yield rig
        rig.release()


@pytest.fixture(params=[True, False], ids=["portable", "avx512"])
def portable(request):
    if not request.param and not AVX512_FLAGS.issubset(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip("this CPU has no AVX-512")
    return request.param


@pytest.mark.parametrize("name", FORMATS)
def test_every_count_of_rows_matches_the_reference_and_gives_the_same_bits(cpu, portable, rng, name):
    """All the experts are the same one, so a row must get one result from them all."""
    counts = [19, *range(1, 9)]
    experts = Experts(Experts.random(1, 272, 176, name).matrices * len(counts))
    choices = choices_with_counts(rng, counts)
    results = experts.check(cpu, portable, *random_rows(rng, 19, 272), choices)
    rows, ranks = np.nonzero(choices >= 0)
    assert_same_bits("a row among fewer others", results[rows, ranks], results[rows, 0])


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_is_exact(cpu, portable, name):
    """Row r has one hidden value, a 1 in column r, since silu(32) is 32 in FP32."""
    gates, ups = np.full((32, 8, 256), 32), np.eye(256).reshape(32, 8, 256) / 32
    codes = np.concatenate([gates, ups], axis=1).reshape(512, 256).astype(BF16)
    down = awkward_matrix(name)
    experts = Experts([(Weights(Format.BF16, codes, np.ones(512, np.float32)), down)])
    results = experts.compute(cpu, portable, np.eye(256), 1, np.zeros((256, 1), int))
    expected = down.values.T.astype(np.float32).astype(BF16).astype(np.float64)
    assert_within("the weights [column, row]", results[:, 0], expected, 0)


@pytest.mark.parametrize(
    ("width", "hidden", "formats", "counts", "threads"),
    [
        (16, 16, "NVFP4", [1], 15),
        (48, 80, "INT4-128z/FP8", [2, 1], 2),
        (2048, 512, "NVFP4", [1, 3], 15),
        (144, 1168, "BF16/INT5-64z", [256, 1, 40], 4),
        (1168, 32, "FP8_GROUPS/INT6-64", [1] * 15, 1),
    ],
)
def test_shapes_and_mixed_formats(cpu, portable, rng, width, hidden, formats, counts, threads):
    experts = Experts.random(len(counts), width, hidden, formats)
    experts.check(cpu, portable, *random_rows(rng, max(counts), width), choices_with_counts(rng, counts), threads)


def test_results_do_not_depend_on_the_threads(cpu, portable, rng):
    experts = Experts.random(40, 208, 144, "NVFP4/INT4-32z")
    inputs = *random_rows(rng, 30, 208), np.array([rng.permutation(40)[:4] for _ in range(30)])
    alone = experts.check(cpu, portable, *inputs, threads=1)
    for threads in (2, 7, 15):
        assert_same_bits(f"with {threads} threads", experts.compute(cpu, portable, *inputs, threads), alone)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_the_layout_here_is_the_gpus(name):
    with contextlib.closing(Device(0)) as device:
        rig = Rig(device)
        for weights in (awkward_matrix(name), random_matrix(name, 144, 272), random_matrix(name, 32, 208)):
            assert_same_bits(f"the bytes of {weights.shape}", weights.pack(rig).data.download(), tiled(weights))
        rig.release()
