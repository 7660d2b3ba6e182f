"""Where checkpoints are made, and which of them last, on the pretend device."""

import itertools

import pytest

from ninfer.cache.prefixes import Sizes
from ninfer.cache.tree import Tier
from ninfer.engine.scheduler import Limits, RoundKind

from .pretend import job_for, random_tokens
from .rig import Rig

OPENING = [1, 2, 3]  # of a reply


def rig_with(lanes=1, pages=200, cache_blocks=200, width=1, **settings):
    return Rig(Limits(lanes, pages * 64 - width, pages, 256, 128, (RoundKind(width, 0),), cache_blocks), **settings)


def asking(history, max_tokens=20, **fields):
    return job_for(history + OPENING, max_tokens, context=200_000, boundaries=[len(history)], **fields)


def after(job, added=50):
    return [*job.prompt.tolist(), *job.output, *random_tokens(added, job.length)]


def test_checkpoints_lie_at_hints_intervals_the_last_boundary_and_the_ends_of_the_prompt_and_the_reply():
    rig = rig_with(interval=1000)
    rig.run(job_for(random_tokens(3000, 0), 20, boundaries=[100, 700, 1050, 2990], hints=[100, 2988]))
    assert rig.positions() == [100, 1050, 2050, 2988, 3000, 3019]


def test_a_prompt_without_boundaries_can_be_sent_again():
    rig, prompt = rig_with(), random_tokens(300, 0)
    assert rig.run(job_for(prompt, 5)) + rig.run(job_for(prompt, 5)) == [0, 299]


def test_where_two_prompts_part_is_kept_for_the_third():
    rig, head = rig_with(), random_tokens(500, 0)
    assert [rig.run(asking([*head, turn, *random_tokens(100, turn)]))[0] for turn in range(3)] == [0, 0, 500]


@pytest.mark.parametrize("state", [2, 0])
@pytest.mark.parametrize("lanes", [1, 2, 4])
def test_requests_that_arrive_together_compute_their_prefix_once(lanes, state):
    rig, head = rig_with(lanes, sizes=Sizes(state)), random_tokens(1000, 0)
    assert rig.run(*(asking([*head, index, *random_tokens(99, index)]) for index in range(4))) == [0, 1000, 1000, 1000]
    assert rig.device.rows_read == 1000 + 4 * 103


def test_followers_go_on_when_their_leader_is_cancelled():
    rig, head = rig_with(lanes=2), random_tokens(1000, 0)
    leader, follower = asking([*head, 1]), asking([*head, 2])
    rig.add(leader)
    rig.add(follower)
    rig.turn(depth=2)
    rig.cancel(leader)
    rig.run()
    assert (follower.cached, rig.device.rows_read) == (512, 1004)


def test_another_salt_neither_hits_nor_follows():
    rig, history = rig_with(lanes=2), random_tokens(300, 0)
    assert rig.run(asking(history, cache_salt="a"), asking(history, cache_salt="b")) == [0, 0]
    assert rig.run(asking(history), asking(history, cache_salt="b")) == [0, 300]


@pytest.mark.parametrize("shared", [9, 63, 64, 65, 200, 310])
def test_without_fixed_state_any_token_can_be_started_from(shared):
    rig, first = rig_with(sizes=Sizes(0)), job_for(random_tokens(300, 0), 20)
    rig.run(first)
    known = after(first)
    assert rig.run(job_for([*known[:shared], (known[shared] + 1) % 250, 5], 5)) == [shared]


def test_without_fixed_state_eviction_takes_only_the_pages_that_it_needs():
    rig, long = rig_with(pages=20, cache_blocks=0, sizes=Sizes(0)), random_tokens(1100, 0)
    rig.run(job_for(long, 1))
    rig.run(job_for(random_tokens(300, 1), 1))
    assert rig.run(job_for(long, 1)) == [14 * 64]  # five pages for the other, and one for its checkpoint


def test_a_long_conversation_outlasts_many_side_requests_in_a_full_pool():
    rig, turn = rig_with(pages=60, cache_blocks=0), asking(random_tokens(2500, 0))
    rig.run(turn)
    for seed in range(1, 16):
        rig.run(asking(random_tokens(150, seed)))
    assert rig.cache.tiers.stats.tiers[Tier.DEVICE].evictions > 15
    assert rig.run(asking(after(turn))) == [turn.length - 1]


@pytest.mark.parametrize("room", [2, 3])
def test_an_agents_100k_tokens_outlast_titles_and_summaries_in_a_pool_that_barely_holds_them(room):
    """Its sizes are those of Qwen3.8-27B with FP8 KV, and `room` is in checkpoints. Summaries fork the conversation."""
    limits = Limits(1, 103_000, 1610, 4096, 1024, cache_blocks=(room - 1) * 76 + 40)
    rig, seeds = Rig(limits, Sizes(75)), itertools.count(1)
    turn = asking(random_tokens(100_000, 0), hints=[15_000])
    rig.run(turn)
    for _ in range(3):
        history = after(turn, 0)
        for _ in range(3):
            for length in (225, 400, 1500):
                rig.run(asking(random_tokens(length, next(seeds)), 2))
            [cached] = rig.run(asking([*history, *random_tokens(100, next(seeds))], 30))
            assert cached >= len(history) - 200
        [cached] = rig.run(turn := asking(after(turn), hints=[15_000]))
        assert cached >= len(history) - 200
    assert rig.cache.tiers.stats.tiers[Tier.DEVICE].evictions > 10


def test_a_short_request_that_shares_its_first_prompt_does_not_age_a_long_conversation():
    rig, opening = rig_with(pages=60, cache_blocks=0), random_tokens(100, 0)
    rig.run(first := asking(opening))
    rig.run(turn := asking(after(first, 2000)))
    for seed in range(1, 8):
        rig.run(asking([*opening, 9, *random_tokens(100, seed)]))
        rig.run(asking(random_tokens(100, seed)))
    assert rig.run(asking(after(turn))) == [turn.length - 1]


def cancel_in_prefill(rig, prompt):
    rig.add(job := asking(prompt))
    rig.turn(depth=1)
    rig.cancel(job)


@pytest.mark.parametrize(("reply", "kept"), [(20, 256), (300, 0)])
def test_a_cancelled_prefill_takes_a_long_conversations_checkpoint_only_if_that_costs_it_fewer_tokens(reply, kept):
    rig = rig_with(pages=32, cache_blocks=20, sizes=Sizes(10))
    rig.run(turn := asking(random_tokens(1500 - reply, 0), reply))
    cancel_in_prefill(rig, prompt := random_tokens(300, 1))
    assert rig.run(asking(prompt)) == [kept]
    assert rig.run(asking(after(turn))) == [1500 - reply if kept else turn.length - 1]


def test_a_checkpoint_that_cannot_get_its_room_evicts_nothing():
    rig = rig_with(sizes=Sizes(2, host=40))
    for length in (1800, 60, 600):
        rig.run(job_for(random_tokens(length, length), 1))
    assert rig.positions(Tier.HOST) == [59, 60, 1799, 1800]


def test_a_long_conversation_that_has_ended_gives_way_in_time():
    rig = rig_with(pages=60, cache_blocks=0)
    rig.run(asking(random_tokens(2500, 0)))
    for seed in range(1, 30):
        rig.run(asking(random_tokens(150, seed)))
    assert max(rig.positions()) < 200


def test_twenty_tool_steps_keep_the_hinted_turn_and_leave_room_for_another_conversation():
    rig = rig_with(pages=60, cache_blocks=10)
    other, question = asking(random_tokens(200, 1)), random_tokens(400, 0)
    rig.run(other)
    turn = asking(question, hints=[400])
    for _ in range(20):
        rig.run(turn)
        previous, turn = turn, asking(after(turn), hints=[400])
    assert previous.cached == len(previous.prompt) - 54
    assert rig.cache.tiers.stats.tiers[Tier.DEVICE].evictions > 30
    assert rig.run(asking(after(other))) == [other.length - 1]
    assert rig.run(asking([*question, 9, *random_tokens(600, 2)])) == [400]


def test_replies_that_the_client_rewrites_do_not_crowd_out_another_conversation():
    rig, history = rig_with(pages=40, cache_blocks=10), random_tokens(400, 0)
    rig.run(other := asking(random_tokens(200, 1)))
    for turn in range(20):
        assert rig.run(asking(history)) == [len(history) - 31 if turn else 0]
        history += [9, *random_tokens(30, turn)]
    assert rig.run(asking(after(other))) == [other.length - 1]


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("state", [2, 0])
def test_a_paused_request_goes_on_from_the_host_and_computes_nothing_again(width, state):
    rig = rig_with(lanes=2, pages=8, cache_blocks=state + 1, width=width, sizes=Sizes(state, host=100))
    assert rig.run(*(job_for(random_tokens(100, seed), 380) for seed in range(2))) == [0, 0]
    assert (rig.scheduler.pauses, rig.cache.tiers.stats.tiers[Tier.HOST].hits) == (1, 1)
    assert rig.device.rows_read == 201


def test_a_restore_holds_up_no_other_lane_and_a_failed_one_is_computed_instead():
    rig, history = rig_with(lanes=2, sizes=Sizes(2, host=100)), random_tokens(300, 0)
    rig.run(asking(history))
    rig.cache.tiers.drop_above(Tier.HOST)
    restored, other = asking(history), asking(random_tokens(50, 1))
    rig.add(restored)
    rig.add(other)
    while other in rig.received:
        rig.turn()
    assert not restored.output
    rig.copier.finish(fails=True)
    rig.run()
    assert (restored.cached, rig.cache.tiers.stats.failed_loads) == (0, 1)


def test_a_request_that_is_cancelled_while_it_is_restored_leaves_its_state_on_the_device():
    rig, history = rig_with(sizes=Sizes(2, host=100)), random_tokens(300, 0)
    rig.run(asking(history))
    rig.cache.tiers.drop_above(Tier.HOST)
    rig.add(job := asking(history))
    assert rig.scheduler.next_step() is None
    rig.cancel(job)
    assert rig.run(asking(history)) == [300]
    assert [rig.cache.tiers.stats.tiers[tier].hits for tier in Tier] == [1, 1, 0]
    rig.check_owners()
