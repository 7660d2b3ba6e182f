"""An artifact's table is NF4 in pages, and its files may end anywhere."""

from ninfer.engine.request import TokenRequest
from tests.engine.test_reuse import tokens
from tests.weights.artifact.rig import object_of
from tests.weights.artifact.test_flash import TABLE, small  # noqa: F401
from tests.weights.artifact.writer import split, write

from .test_serving import ON_DISK, WARM, opened, outcomes


def test_it_gives_the_same_bits_from_its_own_files(small, tmp_path, backend):  # noqa: F811
    directory, payload, *_ = small
    cut = object_of(directory, f"{TABLE}/1")["offset"] + 5000
    path = write(tmp_path / "next.ninfer", split(directory, "next.ninfer", [cut]), payload)
    results = []
    for residency in ({}, ON_DISK):
        with opened(path, backend, **residency) as core:
            results.append(outcomes(core, TokenRequest(tokens(200), WARM, 8)))
    assert results[0] == results[1]
    assert core.plan.disk_total == 0 and "in 2 of the checkpoint's files" in "\n".join(core.plan.describe())
