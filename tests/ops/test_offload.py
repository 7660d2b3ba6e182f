"""The device's side of expert offload, against a host that is played in Python."""

import numpy as np
import pytest

from .compare import assert_same_bits
from .offload import COMPUTING, UNDECIDED, Scattered, ScriptedHost, Step, answering, new_mailbox, plea_of

FATES = ["pinned", "computed", "lost", "lost at once"]

# A GPU changes its tiles at 6 and at 28 rows an expert, and its routing above 32 rows.
shapes = pytest.mark.parametrize(
    ("rows", "padding", "experts", "chosen", "width", "hidden", "formats"),
    [
        (1, 0, 256, 8, 256, 128, "NVFP4"),
        (3, 1, 512, 10, 144, 48, "FP8"),
        (8, 0, 10, 3, 272, 80, "BF16"),
        (32, 0, 17, 15, 128, 32, "INT8-128"),
        (33, 31, 64, 8, 128, 64, "INT4-128z"),
        (40, 0, 10, 3, 144, 272, "INT6-128/INT5-32z"),
        (150, 3, 5, 2, 272, 144, "FP8_GROUPS/INT4-64z"),
        (256, 0, 512, 10, 64, 32, "NVFP4"),
    ],
)


def check_fates(mixture, rows, fates, padding=0):
    mailbox = new_mailbox(mixture.rig, len(rows.logits) + padding, mixture)
    step = Step(mixture, rows, mailbox, padding)
    host = ScriptedHost(step, mailbox, fates)
    with answering(mailbox, host):
        step.check_every_run(lost=[expert for expert, fate in enumerate(fates) if "lost" in fate])
    assert host.pleas == (3 if mixture.misses(rows.logits) else 0)
    assert not plea_of(mailbox).failed


@shapes
def test_places_change_no_bit(rig, rng, rows, padding, experts, chosen, width, hidden, formats):
    mixture = Scattered(
        rig, range(experts), experts=experts, chosen=chosen, width=width, hidden=hidden, formats=formats
    )
    step = Step(mixture, mixture.random_rows(rng, rows), padding=padding)
    step.check_every_run()
    resident = step.rows.upload(rig, step.layout)
    rig.program(mixture.recorder(step.layout, step.rows.logits, resident)).run()
    assert_same_bits("the residual", step.residual.values[:rows].download(), resident.values[:rows].download())


@shapes
def test_hits_beside_misses_of_every_fate(rig, rng, rows, padding, experts, chosen, width, hidden, formats):
    fates = rng.permutation(np.resize(["hit", *FATES], experts))
    cached = np.flatnonzero(fates == "hit")
    mixture = Scattered(rig, cached, 7, experts=experts, chosen=chosen, width=width, hidden=hidden, formats=formats)
    check_fates(mixture, mixture.random_rows(rng, rows), fates, padding)


@pytest.mark.parametrize("fate", FATES[:3])
@pytest.mark.parametrize(("rows", "experts"), [(1, 16), (256, 512)])
def test_every_expert_misses(rig, rng, rows, experts, fate):
    mixture = Scattered(rig, experts=experts, chosen=8, width=64, hidden=32)
    inputs = mixture.random_rows(rng, rows)
    inputs.logits[:, :-1] += 20 * (np.arange(experts) % rows == np.arange(rows)[:, None])  # the fullest plea there is
    check_fates(mixture, inputs, [fate] * experts)


@pytest.mark.parametrize("fate", FATES[:3])
def test_all_rows_miss_the_same_expert(rig, rng, fate):
    mixture = Scattered(rig, set(range(64)) - {31}, experts=64, chosen=4)
    rows = mixture.random_rows(rng, 251)
    rows.logits[:, 31] += 20
    check_fates(mixture, rows, [fate if expert == 31 else "hit" for expert in range(64)], padding=5)


@pytest.mark.parametrize("rows", [4, 70])
def test_an_absent_expert_that_only_padding_could_choose_causes_no_plea(rig, rng, rows):
    mixture = Scattered(rig, range(2, 8))
    inputs = mixture.random_rows(rng, rows)
    inputs.logits[:, :2] -= 20  # the padding's logits are NaN, and a tie goes to the lowest experts
    check_fates(mixture, inputs, ["computed"] * 8, padding=4)


@pytest.mark.parametrize("rows", [5, 20, 100])
@pytest.mark.parametrize("has_host", [False, True], ids=["no-mailbox", "told"])
def test_a_lost_expert_spoils_only_the_slots_that_chose_it(rig, rng, rows, has_host):
    mixture = Scattered(rig, range(7))
    inputs = mixture.random_rows(rng, rows)
    inputs.logits[:, 7] = -20
    inputs.logits[[rows // 5, rows - 1], 7] = 20
    if has_host:
        check_fates(mixture, inputs, ["hit"] * 7 + ["lost"], padding=3)
    else:
        Step(mixture, inputs, padding=3).check_every_run(lost=[7])


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("last_word", [UNDECIDED, COMPUTING], ids=["undecided", "computing"])
@pytest.mark.parametrize("ending", ["timeout", "abort"])
def test_a_wait_without_an_answer_ends_and_every_later_miss_is_lost_at_once(rig, rng, rows, last_word, ending):
    mixture = Scattered(rig, range(2), chosen=4)
    mailbox = new_mailbox(rig, rows, mixture, timeout=0.05 if ending == "timeout" else 3600)
    step, plea, pleas = Step(mixture, mixture.random_rows(rng, rows), mailbox), plea_of(mailbox), []

    def give_up(layer, misses):
        pleas.append(layer)
        for miss in misses:
            miss.verdict = last_word
        plea.aborted = ending == "abort"

    with answering(mailbox, give_up):
        step.check_every_run(lost=range(2, 8))
    assert plea.failed
    assert len(pleas) + bool(plea.miss_count) == 1


def test_a_batch_must_fit_the_mailbox(rig, rng):
    mixture = Scattered(rig, experts=10, chosen=3, width=64, hidden=32)
    step = Step(mixture, mixture.random_rows(rng, 4), new_mailbox(rig, 4, mixture), padding=1)
    with pytest.raises(AssertionError, match="overflows the mailbox"):
        rig.program(step.record)
