"""The charts, in a browser: over the real command and engine, and over totals whose rates are known."""

import json

import pytest

from ..harness import ninfer_serve, scripted_server
from ..wire import exchange, head

TIERS = ["device", "host", "disk"]


def chart(tab, title, part):
    return tab.page.get_by_role("figure", name=title).locator(part)


def heights(tab, title):
    """The heights of the first series' points, from 0 to 100."""
    drawn = chart(tab, title, "g.series-0 :is(.line, .dots)").evaluate_all(
        "paths => paths.flatMap(path => path.getAttribute('d').match(/(?<=,)[\\d.]+/g) ?? [])"
    )
    return [100 - float(y) for y in drawn]


def test_every_chart_moves_with_a_real_engine(tab, expect):
    flags = "--device cpu --max-context 512 --max-tokens 24 --spec mtp --spec-length-policy fixed --expert-cache 1MiB"
    with ninfer_serve("random:tiny-moe", *flags.split(), "--temperature", "0") as (_, url):
        tab.open(url.removesuffix("/v1"))
        expect(tab("#status")).to_have_text("Live")
        assert not any(heights(tab, "Output throughput")) and not heights(tab, "Time to first token")
        tab.say("Hello")
        expect(chart(tab, "Output throughput", ".summary")).to_have_text("Tokens: 24 · Replies: 1")
        assert tab(".reply .tokens").inner_text() == "24 tokens"
        for title in ["Output throughput", "Prompt throughput", "Time to first token", "Cache tiers", "Expert hits"]:
            assert any(heights(tab, title)), title
        assert heights(tab, "Draft acceptance") and len(heights(tab, "Lanes")) > 1
        assert tab(".chart.off").count() == 0
        tab.page.close()


def totals(idle, steps, uptime):
    """An idle server's snapshot, after `steps` equal amounts of work."""
    sizes = zip(TIERS, [(25, 100), (5, 1000), (0, 0)], strict=True)
    return idle | {
        "uptime_seconds": uptime,
        "tokens": idle["tokens"] | {"generated": 5000 + 300 * steps, "prefill": 7 + 9000 * steps},
        "first_token": {"count": 9 + 4 * steps, "seconds": 50 + 0.5 * steps},
        "lanes": idle["lanes"] | {"running": 3, "waiting": 7},
        "cache": {"tiers": {name: {"used_bytes": used, "capacity_bytes": size} for name, (used, size) in sizes}},
        "drafts": {"drafted": 100 + 40 * steps, "accepted": 30 * steps},
        "experts": {"lookups": 100 + 200 * steps, "misses": 100 + 20 * steps},
    }


@pytest.fixture
def served(tab):
    with scripted_server() as served:
        yield served
        tab.page.close()


def test_rates_come_from_differences_and_begin_again_after_a_restart(tab, served, expect):
    idle = json.loads(exchange(served.port, head("/monitor/snapshot", method="GET")).content)
    feed = [totals(idle, 0, uptime=100)]
    tab.page.route("**/monitor/snapshot", lambda route: route.fulfill(json=feed[-1]))
    tab.open(served.url)
    expect(tab("#status")).to_have_text("Live")

    feed.append(totals(idle, 1, uptime=102))
    expect(tab(".headline")).to_have_text(["150tok/s", "4,500tok/s", "125ms", "3", "25%", "75%", "90%"])
    assert chart(tab, "Cache tiers", "li b").all_inner_texts() == ["25%", "0.5%", "\N{EN DASH}"]
    assert chart(tab, "Output throughput", ".top").inner_text() == "200 tok/s"
    assert heights(tab, "Output throughput") == [75]

    tab.tolerated = ("status of 503",)
    tab.page.route("**/monitor/snapshot", lambda route: route.fulfill(status=503), times=1)
    tab.page.wait_for_event("response", lambda response: response.status == 503)  # the history outlasts this
    feed.append(totals(idle, 2, uptime=112))
    expect(chart(tab, "Output throughput", ".headline")).to_have_text("30tok/s")
    tab.page.get_by_role("figure", name="Output throughput").press("Shift+ArrowLeft")
    expect(chart(tab, "Output throughput", ".headline")).to_have_text("150tok/s")
    assert chart(tab, "Output throughput", ".when").inner_text() == "10 s ago"

    feed.append(totals(idle, 0, uptime=1) | {"ready": False})
    expect(tab("#status")).to_have_text("Unavailable")
    assert heights(tab, "Output throughput") == []


def test_a_narrow_window_needs_no_sideways_scrolling(tab, served, expect):
    served.core.script = f"</think>{'word' * 60}\n```\n{'code ' * 60}\n```"
    tab.page.set_viewport_size({"width": 320, "height": 640})
    tab.open(served.url)
    tab.say("long" * 60)
    expect(tab(".answer pre")).to_be_visible()
    overflows = tab("html, #transcript, #charts").evaluate_all("all => all.map(n => n.scrollWidth > n.clientWidth)")
    assert overflows == [False] * 3
