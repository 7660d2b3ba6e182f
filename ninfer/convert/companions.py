"""The files beside the weights. Only known names are taken, so no code and no stale description comes along."""

import json

from ..chat import stand_in
from ..weights.source import Source

NAMES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "LICENSE",
    "NOTICE",
)


def companions(source: Source) -> dict[str, bytes]:
    if source.path is None:
        return {
            "tokenizer.json": stand_in.build_tokenizer().to_str().encode(),
            "tokenizer_config.json": json.dumps(stand_in.SPECIAL_TOKENS).encode(),
            "chat_template.jinja": stand_in.TEMPLATE.encode(),
        }
    return {name: content for name in NAMES if (content := source.resource(name)) is not None}
