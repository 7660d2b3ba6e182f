"""The chat box, in a browser. The server is real, and its engine says what each test tells it to."""

import pytest

from ninfer.chat.vision import VisionOptions
from ninfer.errors import NInferError, OverloadedError
from tests.chat.pictures import abridged, png, web_site
from tests.chat.scripted import thought

from ..harness import MODEL, scripted_server


@pytest.fixture
def core(tab):
    """The engine behind an open page. It is silent until a test gives it a script."""
    with scripted_server() as served:
        tab.open(served.url)
        yield served.core
        tab.page.close()


def test_a_reply_streams_with_its_reasoning_apart_and_joins_the_conversation(tab, core, expect):
    tab.say("Hello")
    first = core.next_submission()
    first.send("Let me see")
    expect(tab(".reasoning p")).to_have_text("Let me see")
    expect(tab(".reasoning p")).to_be_visible()
    first.send(thought(".") + "Hi 🦊")
    expect(tab(".answer")).to_have_text("Hi 🦊")
    expect(tab(".reasoning p")).to_be_hidden()
    first.send(" there<|im_end|>", "stop")
    expect(tab("#send")).to_be_visible()
    # 11 tokens of reasoning, 4 that end it, 13 of the answer and the stop token: 28 after the first, in 2 seconds.
    assert tab(".reply footer span").all_inner_texts()[:2] == ["14 tok/s", "29 tokens"]

    core.script = "Fine"
    tab("#thinking").select_option("off")
    tab.say("And?")
    expect(tab(".answer")).to_have_text(["Hi 🦊 there", "Fine"])
    assert core.prompts[1] == (
        "<|im_start|>user\nHello<|im_end|>\n"
        "<|im_start|>assistant\n<think>\nLet me see.\n</think>\n\nHi 🦊 there<|im_end|>\n"
        "<|im_start|>user\nAnd?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )

    tab("#clear").click()
    tab.say("Anew")
    expect(tab(".answer")).to_have_text(["Fine"])
    assert core.prompts[2].startswith("<|im_start|>user\nAnew")


def test_the_keyboard_alone_writes_lines_sends_and_stops(tab, core, expect):
    expect(tab("#model")).to_have_text(MODEL)
    for key in ["Enter", "a", "Shift+Enter", "b", "Tab", "Tab", "Tab", "Enter"]:
        tab.page.keyboard.press(key)
    submission = core.next_submission()
    assert core.prompts[0].startswith("<|im_start|>user\na\nb<|im_end|>")
    submission.send(thought() + "So far")
    expect(tab(".answer")).to_have_text("So far")
    expect(tab("#message")).to_be_focused()
    tab.page.keyboard.press("Escape")
    assert submission.cancelled()
    expect(tab(".ending")).to_have_text("Stopped")
    expect(tab(".answer")).to_have_text("So far")


def test_a_long_reply_is_followed_until_the_reader_scrolls_up(tab, core, expect):
    below = "node => Math.round(node.scrollHeight - node.scrollTop - node.clientHeight)"
    tab.say("Hello")
    submission = core.next_submission()
    submission.send(thought() + "line\n" * 80 + "one")
    expect(tab(".answer")).to_contain_text("one")
    assert tab("#transcript").evaluate(below) == 0
    place = tab("#transcript").evaluate("node => { node.scrollTop -= 10; return node.scrollTop }")
    submission.send("line\n" * 10 + "two")
    expect(tab(".answer")).to_contain_text("two")
    assert tab("#transcript").evaluate("node => node.scrollTop") == place > 0


def test_markup_from_the_model_or_the_user_stays_text(tab, core, expect):
    with web_site({}) as site:
        markup = (
            f'<img src="{site.url}/a" onerror="window.ran = 1"><script>window.ran = 1</script>'
            f"<style>* {{ display: none }}</style>&lt; ![b]({site.url}/b) [c](javascript:window.ran=1)"
        )
        core.script = thought(markup) + f"{markup}\n\n# {markup}\n`{markup}` **<i>d</i>**\n```html\n{markup}\n\n```"
        tab.say(markup)
        expect(tab(".answer pre")).to_have_text(markup)
        places = [".question p", ".reasoning p", ".answer > p:first-child", ".answer h3", ".answer code"]
        assert [tab(place).text_content() for place in places] == [markup] * len(places)
        tags = tab(".answer *").evaluate_all("nodes => nodes.map(node => node.localName)")
        assert tags == ["p", "h3", "p", "code", "strong", "pre"] and tab(".answer strong").inner_text() == "<i>d</i>"
        assert tab.page.evaluate("window.ran") is None and not site.asked


def test_the_browser_would_refuse_to_parse_a_string_as_markup(tab, core, playwright):
    tab.tolerated = ("TrustedHTML",)
    with pytest.raises(playwright.Error, match="TrustedHTML"):
        tab("#transcript").evaluate("node => { node.innerHTML = '<b>bold</b>' }")


def test_errors_are_shown_and_lose_nothing(tab, core, expect):
    tab.tolerated = ("status of 429",)
    core.refusal = OverloadedError("the queue is full")
    tab.say("Hello")
    expect(tab("#refusal")).to_have_text("the queue is full (HTTP 429)")
    expect(tab("#message")).to_have_value("Hello")

    core.refusal = None
    tab("#send").click()
    submission = core.next_submission()
    submission.send(thought() + "Half")
    submission.send("", "error", NInferError("the device failed"))
    expect(tab(".reply .error")).to_have_text("the device failed")
    expect(tab(".answer")).to_have_text("Half")
    assert tab("#refusal").is_hidden() and core.prompts[0].count("Hello") == 1


def test_a_server_that_goes_away_is_reported(tab, expect):
    tab.tolerated = ("net::ERR_", "status of 503")
    with scripted_server() as served:
        tab.open(served.url)
        tab.say("Hello")
        served.core.next_submission().send(thought() + "Half")
        expect(tab(".answer")).to_have_text("Half")
    expect(tab(".reply .error")).to_have_text("The connection to the server was lost.")
    expect(tab("#status")).to_have_text("Offline")


def test_images_reach_a_server_with_vision(tab, expect):
    files = [("wide.png", png(512, 256)), ("unwanted.png", png()), ("notes.png", b"not a picture")]
    with scripted_server(thought() + "Red", vision=VisionOptions(any_path=False)) as served:
        tab.open(served.url)
        with tab.page.expect_file_chooser() as chooser:
            tab("#attach").click()
        chooser.value.set_files([{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files])
        expect(tab("#refusal")).to_contain_text("notes.png is not an image")
        tab.page.get_by_role("button", name="Remove unwanted.png").click()
        tab.say("What is it?")
        expect(tab(".answer")).to_have_text("Red")
        assert abridged(served.core.prompts[0]).startswith("<|im_start|>user\n(image 128)What is it?<|im_end|>")
        assert tab(".question img").evaluate("image => image.naturalWidth") == 512
        tab.page.close()


def test_a_server_without_vision_is_offered_no_images(tab, core, expect):
    expect(tab("#status")).to_have_text("Live")
    assert tab("#attach").is_hidden()
    tab("#message").evaluate("""box => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File(["x"], "a.png", { type: "image/png" }));
        box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }""")
    expect(tab("#refusal")).to_contain_text("--vision")


def test_a_key_is_asked_for_until_it_is_right_and_lasts_as_long_as_the_tab(tab, expect):
    tab.tolerated = ("status of 401",)
    with scripted_server(thought() + "Hi", api_key="sésame-鍵") as served:
        tab.open(served.url)
        expect(tab("#key")).to_be_focused()
        assert tab("#key-refusal").is_hidden() and tab("#model").inner_text() == ""
        tab("#key").fill("wrong")
        tab("#key").press("Enter")
        expect(tab("#key-refusal")).to_be_visible()
        tab("#key").fill("sésame-鍵")
        tab("#key").press("Enter")
        expect(tab("#status")).to_have_text("Live")
        tab.page.reload()
        tab.say("Hello")
        expect(tab(".answer")).to_have_text("Hi")
        assert tab.page.evaluate("[localStorage.length, document.cookie]") == [0, ""]
        tab.page.close()
