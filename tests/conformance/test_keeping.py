"""What the cache keeps through side requests, disconnects and restarts. The model is random, and drafts."""

import http.client
import json
import queue
import random
import threading
from contextlib import closing, contextmanager
from string import ascii_lowercase
from urllib.parse import urlsplit

import pytest

from ninfer.cache.tree import Tier
from ninfer.chat.service import ChatService
from ninfer.engine.core import Ticket
from ninfer.engine.options import EngineOptions
from ninfer_server.api.app import App
from ninfer_server.api.context import Context
from tests.chat.fakes import PATIENCE, user
from tests.server.harness import ninfer_serve, serving

POOL = 2048
GENERATION_PROMPT = 16  # tokens, at most: the tokenizer spells "assistant" letter by letter


def words(count, seed):
    """Each is one token."""
    return "".join(f" {letter}" for letter in random.Random(seed).choices(ascii_lowercase, k=count))


@contextmanager
def posted(port, messages, route="chat/completions", **fields):
    """Leaving the block disconnects."""
    body = {"model": "random:tiny", "messages": messages, "max_tokens": 4, "temperature": 0} | fields
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("POST", f"/v1/{route}", json.dumps(body))
        with closing(connection.getresponse()) as response:
            assert response.status == 200, response.read()
            yield response


def ask(port, messages, **fields):
    with posted(port, messages, **fields) as response:
        return json.load(response)


def sizes(reply):
    """The prompt's tokens, and how many of them were cached."""
    return reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def next_turn(messages, seed):
    return [*messages, {"role": "assistant", "content": "Yes."}, user(words(20, seed))]


@contextmanager
def served(**options):
    """Yields the core and the port of a server with one lane."""
    options = EngineOptions(spec="mtp", spec_length_policy="fixed", max_context=POOL, **options)
    with closing(ChatService("random:tiny", options)) as service, serving(App(Context(service, service.name))) as port:
        yield service.core, port


@pytest.fixture(scope="module")
def engine(backend):
    with served(device=backend, max_pending_requests=1, prefill_chunk=64) as engine:
        yield engine


@pytest.fixture
def small_pool(backend):
    """No lower tier makes up for a bad eviction."""
    with served(device=backend, kv_capacity=POOL, host_cache_capacity=0) as engine:
        yield engine


@pytest.fixture
def port(engine):
    return engine[1]


class Watch:
    """Sees a core's updates, and can hold the engine at one until the server has cancelled that request."""

    def __init__(self, submit):
        self._submit = submit
        self.hold_at = lambda update: False
        self.held = queue.SimpleQueue()
        self.endings = queue.SimpleQueue()  # each request's finish and its number of tokens

    def submit(self, request, listener):
        cancelled, made = threading.Event(), []

        def listen(update):
            listener(update)
            made.extend(update.tokens)
            if update.finish:
                self.endings.put((update.finish, len(made)))
            elif self.hold_at(update):
                self.hold_at = lambda update: False
                self.held.put(update)
                cancelled.wait(PATIENCE)

        ticket = self._submit(request, listen)
        return Ticket(lambda: (ticket.cancel(), cancelled.set()))


@pytest.fixture
def watch(engine, monkeypatch):
    watch = Watch(engine[0].submit)
    monkeypatch.setattr(engine[0], "submit", watch.submit)
    return watch


def test_side_requests_do_not_push_the_long_chat_out_of_a_small_pool(small_pool):
    core, port = small_pool
    chat = [user(words(3 * POOL // 4, "chat"))]
    prompt, _ = sizes(ask(port, chat))
    for turn in range(2):
        evictions = core.cache_stats().tiers[Tier.DEVICE].evictions
        for side in range(6):  # together they need more than the chat leaves free
            ask(port, [user(words(POOL // 16, f"title {turn} {side}"))])
        assert core.cache_stats().tiers[Tier.DEVICE].evictions >= evictions + 6
        chat = next_turn(chat, turn)
        before, (prompt, cached) = prompt, sizes(ask(port, chat))
        assert cached >= before - GENERATION_PROMPT


@pytest.mark.parametrize("role", ["user", "system"])
@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_the_second_question_about_a_marked_document_finds_it(port, route, role):
    document = {"type": "text", "text": words(150, route + role), "cache_control": {"type": "ephemeral"}}

    def cached(question):
        messages = [{"role": role, "content": [document, {"type": "text", "text": question}]}]
        fields = {"input": messages, "max_output_tokens": 1} if route == "responses" else {"max_tokens": 1}
        return ask(port, messages, route=route, **fields)["timings"]["cache_n"]

    assert cached(words(20, "first")) == 0
    assert 150 <= cached("s " + words(20, "second")) < 160  # with the tokens that open the message


def test_a_client_that_leaves_the_queue_frees_its_place_at_once(port, watch):
    watch.hold_at = lambda update: update.tokens
    question = [user(words(100, "queued"))]
    with posted(port, [user("Go on.")], stream=True, max_tokens=None, ignore_eos=True):
        watch.held.get(timeout=PATIENCE)
        with posted(port, question, stream=True):
            pass
    assert sorted(watch.endings.get(timeout=PATIENCE) for _ in "12")[0] == ("cancelled", 0)
    assert sizes(ask(port, question))[1] == 0


def test_a_client_that_leaves_during_prefill_finds_what_was_read(port, watch):
    watch.hold_at = lambda update: (update.prompt_read or 0) >= 200
    question = [user(words(700, "prefilling"))]
    with posted(port, question, stream=True, return_progress=True):
        read = watch.held.get(timeout=PATIENCE).prompt_read
    assert watch.endings.get(timeout=PATIENCE) == ("cancelled", 0)
    prompt, cached = sizes(ask(port, question))
    assert read <= cached < prompt - 200  # and the rest was not read for no one


def test_a_client_that_leaves_during_the_reply_finds_its_prompt(port, watch):
    watch.hold_at = lambda update: update.tokens
    question = [user(words(300, "decoding"))]
    with posted(port, question, stream=True, max_tokens=None, ignore_eos=True):
        watch.held.get(timeout=PATIENCE)
    finish, made = watch.endings.get(timeout=PATIENCE)
    assert finish == "cancelled" and made < 50
    prompt, cached = sizes(ask(port, question))
    assert cached >= prompt - GENERATION_PROMPT


def test_a_disk_cache_outlives_the_server(backend, tmp_path):
    flags = f"--device {backend} --spec mtp --spec-length-policy fixed --max-context {POOL} --max-concurrency 1"
    flags += f" --disk-cache {tmp_path}"
    scored = {"enable_thinking": False, "logprobs": True, "top_logprobs": 5, "cache_salt": "ours"}
    chat = [user(words(400, "restart"))]

    with ninfer_serve("random:tiny", *flags.split()) as (process, url):
        port = urlsplit(url).port
        prompt, _ = sizes(ask(port, chat, **scored))
        before = ask(port, chat, **scored)
        process.terminate()
        assert process.wait(PATIENCE) == 0

    with ninfer_serve("random:tiny", *flags.split()) as (_, url):
        port = urlsplit(url).port
        assert sizes(ask(port, chat, **scored | {"cache_salt": "theirs"})) == (prompt, 0)
        after = ask(port, chat, **scored)
    assert sizes(after) == sizes(before) and sizes(after)[1] >= prompt - 2 * GENERATION_PROMPT
    assert after["choices"] == before["choices"]  # to the last digit of every log-probability
