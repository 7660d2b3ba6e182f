"""A small vocabulary whose tokens straddle every boundary, and a sampler that follows a guide at random."""

import functools
import json
import random
import re

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from ninfer.chat.grammar import Guides, Wishes
from ninfer.chat.tokenizer import Tokenizer, byte_alphabet

MERGED = [
    *("\n\n", "\n\n\n", "\n{", "  ", "    ", '{"', '":', '": ', '": "', '",', '", "', '"}', '"}}\n', "}\n", "[]", "{}"),
    *(
        "</",
        ">\n",
        "\n<",
        "\n</",
        ">\n</",
        ">\n<",
        "parameter",
        "function",
        "=a",
        "=p",
        "</parameter>",
        "\n</parameter>\n",
    ),
    *("<parameter=", "</function>", "</function>\n", "true", "false", "null", "None", "10", "ab", " the", "é", "狐"),
]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEXTS = [bytes([byte]) for byte in range(256)] + [text.encode() for text in MERGED + SPECIAL + TAGS]
ID = {text: 256 + index for index, text in enumerate(MERGED + SPECIAL + TAGS)}
END, THINK, END_THINK, CALL, END_CALL = (ID[text] for text in ["<|im_end|>", *TAGS])
STOPS = frozenset({END, ID["<|endoftext|>"]})
EVERYTHING = frozenset(range(len(TEXTS)))
WORDS = len(TEXTS) // 32 + 3  # a model has more rows than its tokenizer has tokens

_CONTROL = re.compile(b"(%s)" % "|".join(map(re.escape, SPECIAL + TAGS)).encode())
_LONGEST_FIRST = re.compile(
    b"|".join([*(re.escape(text.encode()) for text in sorted(MERGED, key=len, reverse=True)), b"."]), re.DOTALL
)
_CLOSING = (
    {ord(c) for c in '"]},\n'} | {ID[t] for t in ('"}', "\n</parameter>\n", "</function>", "<parameter=")} | STOPS
)


@functools.cache
def tokenizer():
    alphabet = byte_alphabet()
    spellings = ["".join(alphabet[byte] for byte in text) for text in TEXTS[: 256 + len(MERGED)]]
    backend = tokenizers.Tokenizer(models.BPE({spelling: token for token, spelling in enumerate(spellings)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    return Tokenizer(backend)


@functools.cache
def guides():
    return Guides(tokenizer(), STOPS)


def guide(**wishes):
    return guides().build(Wishes(**{"reasoning": "closed", "call_format": "xml", **wishes}))


def tool(name, properties=None, required=(), strict=False, **keywords):
    schema = {"type": "object", "properties": properties or {}, "required": list(required), **keywords}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def spell(text, merged=True):
    """Tags become their tokens. The rest takes the longest tokens, or else one for each byte."""
    tokens = []
    for index, piece in enumerate(_CONTROL.split(text.encode())):
        parts = [piece] if index % 2 else _LONGEST_FIRST.findall(piece) if merged else [bytes([b]) for b in piece]
        tokens += map(TEXTS.index, parts)
    return tokens


def text_of(tokens):
    return b"".join(TEXTS[token] for token in tokens if token not in STOPS).decode()


def rows(guide, drafts=(), words=WORDS):
    """For each row, the tokens that it allows, or None if it was not written."""
    masks = np.full((len(drafts) + 1, words), 0xA5A5A5A5, np.uint32)
    written = guide.fill_masks(drafts, masks)
    bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
    return [set(np.flatnonzero(row).tolist()) if written >> j & 1 else None for j, row in enumerate(bits)]


def allowed(guide):
    [row] = rows(guide)
    return EVERYTHING if row is None else row


def follows(guide, tokens):
    for token in spell(tokens) if isinstance(tokens, str) else tokens:
        if token not in allowed(guide):
            return False
        guide.advance([token])
    return True


def accepts(text, **wishes):
    """Whether the text can be a whole reply. How it is cut into tokens must not matter."""
    [verdict] = {follows(guide(**wishes), [*spell(text, merged), END]) for merged in (True, False)}
    return verdict


def pick(chance, options):
    """A random token, with a liking for long ones and for those that close something."""
    assert options, "the guide allows nothing"
    liked = chance.choice([_CLOSING, _CLOSING, ID.values(), range(128), EVERYTHING])
    return chance.choice(sorted(options.intersection(liked) or options))


def sample(guide, seed, limit=600):
    """None if the reply does not end."""
    chance, tokens = random.Random(seed), []
    for _ in range(limit):
        tokens.append(pick(chance, allowed(guide)))
        if tokens[-1] in STOPS:
            return tokens
        guide.advance(tokens[-1:])
    return None


def samples(count, **wishes):
    finished = list(filter(None, (sample(guide(**wishes), seed) for seed in range(count))))
    assert len(finished) > count / 2
    return finished


def xml_call(name, *pairs):
    """Each pair is a key and its value's text."""
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def json_call(name, *pairs):
    """Each pair is a key and its value."""
    members = ", ".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in pairs)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{{members}}}}}\n</tool_call>'
