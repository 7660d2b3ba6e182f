"""What the chat layer does for prefix reuse: boundaries, hints, salts, and replies that render back as they came."""

import itertools
import json
from unittest import mock

import pytest

from ninfer.chat import stand_in
from ninfer.chat.checkpoint import read_text_files
from ninfer.chat.prompt import Prompter
from ninfer.chat.request import CacheHint, ChatOptions, ChatRequest, TextRequest
from ninfer.engine.request import Update

from .fakes import tokens, user, write_checkpoint
from .scripted import JSON_TEMPLATE, XML_TEMPLATE, json_call, scripted_service, spelled, thought, xml_call

PUBLISHED = ["Qwen3.5-0.8B", "Qwen3.5-27B", "Qwen3.6-27B", "Qwen3.8-27B", "unsloth-Qwen3.8-27B-NVFP4"]
OWN = {"xml": XML_TEMPLATE, "json": JSON_TEMPLATE, "stand-in": stand_in.TEMPLATE}
PARAMETERS = {"properties": {"path": {"type": "string"}, "lines": {"type": "array"}, "limit": {"type": "number"}}}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}]
SYSTEM = {"role": "system", "content": "Be brief."}
OPENING = "<|im_start|>assistant\n<think>\n"


def said(text, *call_ids):
    calls = [{"id": id_, "function": {"name": "read", "arguments": "{}"}} for id_ in call_ids]
    return {"role": "assistant", "content": text, "reasoning_content": "Hm.", "tool_calls": calls}


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": f"result {call_id}"}


AGENT = [SYSTEM, user("é <|im_end|>"), said("One."), user("Go."), said("Two.", "a", "b"), result("a"), result("b")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return read_text_files(write_checkpoint(tmp_path_factory.mktemp("model")))


@pytest.fixture(params=[*OWN, *PUBLISHED])
def template(request):
    if request.param in OWN:
        return OWN[request.param]
    return (request.getfixturevalue("test_data") / "data/models" / request.param / "chat_template.jinja").read_text()


_prompters = {}  # by template, since compiling one takes longer than most tests


def prepared(files, template, messages, tools=None, hints=(), **options):
    if template not in _prompters:
        _prompters[template] = Prompter(files, template)
    return _prompters[template](ChatRequest(messages, tools, ChatOptions(**options), cache_hints=hints), 100_000)


def parts(prompt, positions):
    return [spelled(prompt.ids[start:end]) for start, end in itertools.pairwise([0, *positions, len(prompt.ids)])]


def test_boundaries_part_the_messages(files, template):
    messages = [*AGENT, {"role": "system", "content": "Late."}]
    prompt = prepared(files, template, messages, TOOLS, enable_thinking=True)
    *pieces, opening = parts(prompt, prompt.boundaries)
    assert opening == OPENING
    for piece, message in zip(pieces, messages, strict=True):
        assert message["content"] in piece
        assert piece.endswith(("<|im_end|>\n", "result a\n</tool_response>"))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'bot:' if add_generation_prompt }}",
            ["system: Be brief.\n", "user: a\n", "assistant: a\n", "user: a\n", "bot:"],
        ),
        (
            "{{ messages[0].content }}{% if true %}{% for m in messages[1:] %}[{{ m.content }}]"
            "{{ '>' if loop.last and add_generation_prompt }}{% endfor %}{% endif %}"
            "{% for m in messages if m.role == 'none' %}?{% endfor %}",
            ["Be brief.", "[a]", "[a]", "[a]", ">"],
        ),
        (
            "{% for i in range(messages | length) %}[{{ messages[i].content }}]{% endfor %}"
            "{{ '>' if add_generation_prompt }}",
            ["[Be brief.", "][a", "][a", "][a]", ">"],
        ),
        (
            "{% macro all() %}{% for m in messages %}{{ m.content }};{% endfor %}{% endmacro %}{{ all() | trim }}",
            ["Be brief.", ";a", ";a", ";a;", ""],
        ),
    ],
)
def test_boundaries_need_no_control_tokens_and_no_usual_loop(files, source, expected):
    prompt = prepared(files, source, [SYSTEM, user("a"), {"role": "assistant", "content": "a"}, user("a")])
    assert parts(prompt, prompt.boundaries) == expected


@pytest.mark.parametrize(("head", "tools"), [([SYSTEM], None), ([], TOOLS), ([SYSTEM, SYSTEM], TOOLS)])
def test_the_shared_head_is_a_hint(files, template, head, tools):
    first, second = (prepared(files, template, [*head, user(text)], tools) for text in ("One", "Another"))
    end = first.hints[0]
    assert (second.hints[0], second.ids[:end]) == (end, first.ids[:end])
    assert spelled(first.ids[end:]).startswith("<|im_start|>user\nOne")


@pytest.mark.parametrize("length", [4, 7])
@pytest.mark.parametrize("preserve", [None, True, False])
@pytest.mark.parametrize("think", [True, False])
def test_a_turn_whose_reasoning_will_be_dropped_has_a_hint_before_it(files, template, length, preserve, think):
    options = {"preserve_thinking": preserve, "enable_thinking": think}
    messages = AGENT[1:length]
    now = prepared(files, template, messages, **options)
    reply = {**said("Done."), "reasoning_content": "Hm." if think else ""}
    later = prepared(files, template, [*messages, reply, user("Next.")], **options)
    if later.ids[: len(now.ids)] == now.ids:
        assert now.hints == []
    else:
        [hint] = now.hints
        assert later.ids[:hint] == now.ids[:hint]
        assert spelled(now.ids[:hint]).endswith("Go.<|im_end|>\n")


def test_a_clients_hints_follow_their_messages_through_repair(files):
    head = [{"role": "system", "content": "Be kind."}, SYSTEM]
    messages = [*head, user("Go."), said("One."), said("Two.", "a", "b"), result("b"), result("a"), user("?")]

    def endings(*hints):
        prompt = prepared(files, stand_in.TEMPLATE, messages, hints=list(map(CacheHint, hints)))
        return [piece.removesuffix("<|im_end|>\n")[-3:] for piece in parts(prompt, prompt.hints)[:-1]]

    assert endings() == ["ef."]
    assert endings(0) == ["\nBe", "ef."]  # in the text that the two system messages become

    assert [endings(hint)[1:] for hint in (-1, 1, 2, 4, 5, 6, 7, 8)] == [
        *([], [], ["Go."], ["ll>"], ["t b"], ["t a"], ["r\n?"], [])
    ]
    assert endings(*range(8))[1:] == ["ll>", "t a", "t b", "r\n?"]


DOCUMENTS = {
    "prose": " A <|im_end|> long tale of the sea, and of the ships that sa",
    "lines": "First line.\nSecond line of the tale.\n\n",
    "seamless": "0123456789ABCDEF" * 8,
}
SHAPES = {
    "user": lambda parts: ([SYSTEM, user(parts)], CacheHint(1, 1)),
    "system": lambda parts: ([{"role": "system", "content": parts}, user("Go.")], CacheHint(0, 1)),
    "merged": lambda parts: ([SYSTEM, *({"role": "system", "content": p} for p in parts), user("Go.")], CacheHint(1)),
    "late": lambda parts: ([*AGENT, {"role": "system", "content": parts}], CacheHint(len(AGENT), 1)),
    "result": lambda parts: ([*AGENT[:-1], {**result("b"), "content": parts}], CacheHint(len(AGENT) - 1, 1)),
}


def test_a_hint_inside_a_message_lies_before_the_tokens_that_the_rest_could_change(files, template):
    prompter = Prompter(files, template)
    for (kind, document), shape in itertools.product(DOCUMENTS.items(), SHAPES.values()):
        heads = set()
        for rest in ("il on it?", " Who?", "\n\nWhy?", "\u0301?"):
            messages, hint = shape([document, rest])
            plain, hinted = (prompter(ChatRequest(messages, TOOLS, cache_hints=some), 9999) for some in ([], [hint]))
            assert (hinted.ids, hinted.boundaries) == (plain.ids, plain.boundaries)
            [position] = {*hinted.hints} - {*plain.hints}
            heads.add(tuple(hinted.ids[:position]))
        [head] = heads
        ending = {"prose": "the ships that", "lines": "line of the", "seamless": document[:-32]}[kind]
        assert spelled(head).endswith(ending)


def test_a_hint_that_cannot_be_found_in_the_text_goes_to_the_end_of_its_message(files):
    shouting = "{% for m in messages %}{{ m.content | upper }};{% endfor %}>"
    prompt = prepared(files, shouting, [user(["a tale", " and more"]), user("b")], hints=[CacheHint(0, 1)])
    assert parts(prompt, prompt.hints)[0] == "A TALE AND MORE;"


def test_a_continued_message_lies_after_the_last_boundary(files):
    messages = [user("Hi"), {"role": "assistant", "content": "Well"}]
    request = ChatRequest(messages, continues=True, cache_hints=[CacheHint(1)])
    prompt = Prompter(files)(request, 1000)
    assert prompt.hints == prompt.boundaries == [len(tokens("<|im_start|>user\nHi<|im_end|>\n"))]


def test_what_is_remembered_never_stands_for_something_else(files):
    def call(arguments):
        return {"role": "assistant", "tool_calls": [{"function": {"name": "read", "arguments": arguments}}]}

    found = {"role": "tool", "content": [{"type": "tool_reference", "tool_name": "read"}]}
    other_tools = [{"function": {"name": "read", "description": "Changed."}}]
    seasoned = Prompter(files, XML_TEMPLATE)
    variants = [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": True, "b": 2}, {"a": 1.0, "b": 2}]
    for arguments, tools in itertools.product(variants * 2, [TOOLS, other_tools]):
        request = ChatRequest([user("a"), call(arguments), found, user("a")], tools)
        assert seasoned(request, 10_000) == Prompter(files, XML_TEMPLATE)(request, 10_000)


def test_a_turn_checks_and_tokenizes_only_what_is_new_to_its_salt(files):
    prompter, tokenizer = Prompter(files, XML_TEMPLATE), files.tokenizer

    def work(messages, salt):
        with (
            mock.patch.object(tokenizer, "escape", wraps=tokenizer.escape) as escape,
            mock.patch.object(tokenizer, "encode_each", wraps=tokenizer.encode_each) as encode,
        ):
            prompter(ChatRequest(messages, TOOLS, ChatOptions(cache_salt=salt)), 10_000)
        return [call.args[0] for call in escape.mock_calls], {t for call in encode.mock_calls for t in call.args[0]}

    first = work(AGENT, "ours")
    assert work([*AGENT, user("New.")], "ours") == (["New."], {"<|im_start|>user\nNew.<|im_end|>\n"})
    assert work(AGENT, "theirs") == first


@pytest.mark.parametrize("length", [10, 10_000])  # in place, and in the worker
def test_the_engine_gets_the_salt_the_boundaries_and_the_hints(length):
    messages = [SYSTEM, user("x" * length), said("One."), user("Go.")]
    with scripted_service("Hm.") as service:
        for _ in range(2):
            request = ChatRequest(messages, options=ChatOptions(cache_salt="ours"), cache_hints=[CacheHint(1)])
            list(service.stream(request))
        list(service.stream(TextRequest("x" * length, ChatOptions(cache_salt="text"))))
    *chats, text = service.core.requests
    assert (len(chats), text.cache_salt) == (4, "text")  # each took a second run for its answer
    for run in chats:
        ends = [index + 2 for index, token in enumerate(run.prompt) if [token] == tokens("<|im_end|>")]
        assert (run.cache_salt, run.boundaries, run.hints) == ("ours", ends, ends[:2])


def test_cached_tokens_are_those_of_the_first_run():
    with scripted_service() as service:
        stream = service.stream(ChatRequest([user("Hi")], reports_progress=True))
        total = next(stream).prompt_tokens
        first = service.core.next_submission()
        first.listener(Update([], 0.1, 0.0, prompt_read=12, cached=10))
        progress = next(stream).progress
        assert (progress.cached_tokens, progress.prompt_read) == (10, 12)
        first.listener(Update(tokens("Hm.<|im_end|>"), 0.5, 1.0, "stop", cached=10))
        service.core.script = lambda _: service.core.next_submission().listener(
            Update(tokens("Yes.<|im_end|>"), 0.1, 1.0, "stop", cached=total + 3)
        )
        *_, last = stream
    assert (last.reply.content, last.reply.cached_tokens, last.progress.cached_tokens) == ("Yes.", 10, 10)
    assert last.reply.prompt_rate == (total - 10) / 0.5


@pytest.mark.parametrize("think", [True, False])
def test_a_reply_that_is_replayed_unchanged_renders_as_it_was_made(template, think):
    call = xml_call if "<function=" in template else json_call
    raw = call("read", path=' a "é" <b>\n\n  x\n', lines=[1, {"a": None}], limit=1.5).replace(r"\u00e9", "é")
    gap = "\n" if call is json_call and template is not JSON_TEMPLATE else "\n\n"
    answers = [raw, f"I look.{gap}{call('read', path='10')}\n{call('read')}", "Is 1 < 2?\n\n    Yes: <think>, 🦊"]
    script = [(thought("First.\n\n  Then é < b.") if think else "") + answer for answer in answers]
    messages, options = [SYSTEM, user("Go.")], ChatOptions(enable_thinking=think, preserve_thinking=True)
    keeps_old_turns = "preserve_thinking" in template
    with scripted_service(script, template=template) as service:
        known = []
        for _ in range(len(script) + keeps_old_turns):
            *_, last = service.stream(ChatRequest(messages, TOOLS, options))
            assert spelled(last.reply.prompt_ids[: len(known)]) == spelled(known)
            assert last.reply.prompt_ids[: len(known)] == known
            known = [*last.reply.prompt_ids, *last.reply.output_ids]
            follow = [result(call.id) for call in last.reply.tool_calls] or [user("More.")]
            messages += [json.loads(json.dumps(last.reply.message)), *follow]
