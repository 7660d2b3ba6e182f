"""A tokenizer and a template for `random:` models, which have no files.

They have the size and the control tokens of Qwen3.5's, so that every cost around the model is the real one.
"""

from itertools import islice, product
from string import ascii_lowercase

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from .tokenizer import byte_alphabet

SIZE = 248_077
_FIRST_CONTROL = 248_044
_SPECIAL = {
    248_044: "<|endoftext|>",
    248_045: "<|im_start|>",
    248_046: "<|im_end|>",
    248_053: "<|vision_start|>",
    248_054: "<|vision_end|>",
    248_056: "<|image_pad|>",
    248_057: "<|video_pad|>",
}
_MARKUP = {
    248_058: "<tool_call>",
    248_059: "</tool_call>",
    248_066: "<tool_response>",
    248_067: "</tool_response>",
    248_068: "<think>",
    248_069: "</think>",
}

SPECIAL_TOKENS = {"eos_token": "<|im_end|>"}

TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\nYou may call these tools: ' ~ tools | tojson ~ '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\n' }}
    {%- if message.role == 'assistant' and preserve_thinking is not false %}
        {{- '<think>\n' ~ message.reasoning_content ~ '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {{- '\n' if message.content or not loop.first }}
        {{- '<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' }}
    {{- '\n</think>\n\n' if enable_thinking is false }}
{%- endif %}
"""


def build_tokenizer() -> tokenizers.Tokenizer:
    """Byte-level BPE. After the 256 bytes come " a" to " z", " aa" and so on, each merged from an earlier token."""
    alphabet = byte_alphabet()
    space = alphabet[ord(" ")]
    endless = (
        space + "".join(letters) for length in range(1, 5) for letters in product(ascii_lowercase, repeat=length)
    )
    words = list(islice(endless, _FIRST_CONTROL - len(alphabet)))
    vocabulary = {spelling: token for token, spelling in enumerate(alphabet + words)}

    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    names = _SPECIAL | _MARKUP
    tokenizer.add_tokens(
        [
            AddedToken(names.get(token, f"<|reserved_{token}|>"), special=token in _SPECIAL, normalized=False)
            for token in range(_FIRST_CONTROL, SIZE)
        ]
    )
    return tokenizer
