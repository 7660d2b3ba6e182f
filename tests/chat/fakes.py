"""A checkpoint with text files but no weights, and an engine core that says what a test tells it to."""

import json
import queue
import re
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest import mock

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from ninfer.cache.stats import CacheStats
from ninfer.chat import stand_in
from ninfer.chat.service import ChatService
from ninfer.engine.options import EngineOptions
from ninfer.engine.request import Update
from ninfer.engine.stats import EngineStats, Facts

PATIENCE = 60  # seconds; only a failing test waits this long
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CONTROL = {spelling: 256 + index for index, spelling in enumerate(SPECIAL + MARKUP)}
# Only in a tokenizer that asks for them.
VISION = {
    f"<|{name}|>": 263 + index for index, name in enumerate(["vision_start", "vision_end", "image_pad", "video_pad"])
}


def byte_tokenizer(vision=False):
    """Each byte is its own id, so a test can spell out any prompt or reply without the code under test."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spare = iter(character for character in alphabet if ord(character) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(spare): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(spelling, normalized=True) for spelling in MARKUP])
    tokenizer.add_special_tokens(list(VISION) if vision else [])
    tokenizer.enable_truncation(8)  # as a careless checkpoint might
    tokenizer.enable_padding(length=8)
    return tokenizer


def tokens(text):
    """The ids of `text`, with control spellings as control tokens."""
    pieces = re.split(f"({'|'.join(map(re.escape, CONTROL))})", text)
    return [token for piece in pieces for token in ([CONTROL[piece]] if piece in CONTROL else piece.encode())]


def write_checkpoint(folder, *, config=None, generation=None, template=stand_in.TEMPLATE, vision=False):
    folder.mkdir(exist_ok=True)
    byte_tokenizer(vision).save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "llama"}))
    (folder / "generation_config.json").write_text(json.dumps(generation or {}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": template}))
    return folder


class Submission:
    def __init__(self, request, listener):
        self.request, self.listener = replace(request, prompt=list(request.prompt)), listener
        self._cancellations = queue.SimpleQueue()

    def send(self, text, finish=None, error=None):
        self.listener(Update(tokens(text), 0.5, 2.0, finish, error))

    def cancel(self):
        self._cancellations.put(True)

    def cancelled(self, wait=PATIENCE):
        try:
            return self._cancellations.get(timeout=wait)
        except queue.Empty:
            return False


class ScriptedCore:
    """Says `script`, a token an update. With no script, the test speaks through the submission."""

    max_context = 20_000
    facts = Facts("scripted", lanes=4, max_pending=None, drafts="none")
    healthy = True
    failure = None
    refusal = None
    closed = False

    def __init__(self, script=None):
        self.script = script
        self._submissions = queue.SimpleQueue()

    def submit(self, request, listener):
        if self.refusal:
            raise self.refusal
        submission = Submission(request, listener)
        self._submissions.put(submission)
        if self.script is not None:
            output = tokens(self.script)[: request.max_tokens]
            for token in output:
                listener(Update([token], 0.5, 2.0))
            submission.send("", "stop" if request.stop_tokens.intersection(output[-1:]) else "length")
        return submission

    def check_room(self, ahead=0):
        pass

    def record_short_prefills(self):
        pass

    def watch(self, seconds):
        pass

    def stats(self):
        return EngineStats()

    def cache_stats(self):
        return CacheStats()

    def expert_stats(self):
        return None

    def next_submission(self):
        return self._submissions.get(timeout=PATIENCE)

    def close(self):
        self.closed = True


def scripted(core):
    """While this is active, loading a model gives `core`."""
    return mock.patch("ninfer.chat.service.Core", return_value=core)


@contextmanager
def scripted_service(folder, core, **keywords):
    with scripted(core), closing(ChatService(str(folder), EngineOptions(), **keywords)) as service:
        yield service


def user(content):
    return {"role": "user", "content": content}
