"""Where a text can be cut so that its parts, tokenized apart, give the ids of the whole."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken

# Before the space between two words, and at the start of a line that follows a line of text.
_BETWEEN_WORDS = r"(?<=[a-z]) [a-z]|(?<=[!-~\u3001-\u9fff]\n)[A-Za-z\u4e00-\u9fff]"

# No match of these spans such a place, or depends on what lies beyond one. They are Qwen3.5's, Qwen3's and Llama 3's.
_WORD_PATTERNS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?" + middle + r"+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for middle in (
        r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]",
        r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]",
        r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]",
    )
}


def seam_pattern(backend: tokenizers.Tokenizer) -> re.Pattern[str]:
    """A match begins at a seam. Any tokenizer has them at its control tokens, and the usual ones between words too."""
    added = backend.get_added_tokens_decoder().values()
    seams = [re.escape(spelling) for spelling in _separators(added)]
    greedy = any(t.lstrip or t.rstrip or t.single_word or re.search(r"\s", t.content) for t in added)
    if not greedy and _keeps_words_apart(backend):
        seams.append(_BETWEEN_WORDS)
    return re.compile("|".join(seams) or "(?!)")


def _separators(added: Collection[AddedToken]) -> Iterator[str]:
    """The tokenizer splits at added tokens before all else. These match anywhere, and take nothing before them."""
    spellings = [token.content for token in added if not token.normalized and re.match(r"[^\w\s]", token.content)]
    openers = {spelling[0] for spelling in spellings}
    rivals = {t.content[at:] for t in added for at in range(1, len(t.content)) if t.content[at] in openers}
    rivals |= {token.content for token in added if token.lstrip or token.single_word}
    return (s for s in spellings if not any(s.startswith(rival) or rival.startswith(s) for rival in rivals))


def _keeps_words_apart(backend: tokenizers.Tokenizer) -> bool:
    steps = _steps(backend.pre_tokenizer, "pretokenizers")
    return (
        all(step["type"] == "NFC" for step in _steps(backend.normalizer, "normalizers"))
        and all(map(_is_known, steps))
        and any(step["type"] == "Split" or step.get("use_regex") for step in steps)
    )


def _is_known(step: Mapping[str, Any]) -> bool:
    if step["type"] == "Split":
        return step["pattern"].get("Regex") in _WORD_PATTERNS and step["behavior"] == "Isolated" and not step["invert"]
    return bool(step["type"] == "Digits" or (step["type"] == "ByteLevel" and not step["add_prefix_space"]))


def _steps(stage: Any, key: str) -> list[Mapping[str, Any]]:
    settings = json.loads(stage.__getstate__()) if stage is not None else {key: []}
    return list(settings.get(key, [settings]))
