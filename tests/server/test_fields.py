"""The reading of bodies that every API shares."""

import asyncio
import json
import time

from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_server.api.fields import read_body
from ninfer_server.api.pacing import collect


@settings(deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([r"\ud83e", r"\uDD8A", r"\\", "ud83e", r"\u0041", r"\n", "é"])).map("".join))
def test_half_a_character_is_replaced_and_nothing_else_changes(escapes):
    body = f'{{"text": "{escapes}"}}'
    expected = "".join("\ufffd" if "\ud800" <= unit <= "\udfff" else unit for unit in json.loads(body)["text"])
    assert read_body(body.encode()).raw("text") == expected


def test_long_work_lets_other_tasks_run_between_its_steps():
    order = []

    def steps():
        for number in range(3):
            time.sleep(0.002)
            order.append("work")
            yield number

    async def scenario():
        asyncio.get_running_loop().call_soon(order.append, "other")
        return await collect(steps())

    assert (asyncio.run(scenario()), order) == ([0, 1, 2], ["work", "other", "work", "work"])
