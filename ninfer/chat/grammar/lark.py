"""Writes grammars in llguidance's dialect of Lark, and words its complaints about them."""

import json
import re

import llguidance

from ...errors import RequestError
from . import trial

ANY = "/(?s:.*)/"
# For use under a negation. It takes broken UTF-8 too, so llguidance sees without a search that nothing is left.
ANY_BYTES = r"(~/[^\s\S]/)"
MAX_SOURCE_BYTES = 1 << 20

_LARGEST_WITHOUT_TRIAL = 8192  # characters, too few to overflow a stack
_LONGEST_COMPLAINT = 300


class UnusableError(Exception):
    """A schema, pattern or grammar cannot be enforced. `kind` is invalid, unsupported or unsatisfiable."""

    def __init__(self, message: str, kind: str = "invalid") -> None:
        super().__init__(message)
        self.kind = kind

    @classmethod
    def from_complaint(cls, complaint: str) -> "UnusableError":
        """llguidance quotes the lines of the Lark, which the user has never seen."""
        text = re.split(r"\n +\d+ \| |<non-verbose/>", complaint, maxsplit=1)[0]
        text = re.sub(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?|\n +\^+|(?<=\n)error: ", "", text)
        text = " ".join(text.split(". Enable ")[0].split())[:_LONGEST_COMPLAINT]
        if re.search("Unsatisfiable|NoExtension", text):
            return cls("nothing matches it" if "NoExtension" in text else text, "unsatisfiable")
        unsupported = re.search(
            "(?i)unimplemented|not supported|unsupported|failed to generate|retriev|too |fuel", text
        )
        return cls(text, "unsupported" if unsupported else "invalid")

    def refusal(self, field: str, subject: str) -> RequestError:
        code = f"{self.kind if subject == 'json_schema' else 'invalid'}_{subject}"
        return RequestError(f"{field} cannot be enforced: {self}", field, code)


def grammar(rules: str) -> str:
    """Without forcing, a fixed text may be spelled with any tokens, so the model and its drafter keep their habits."""
    text = llguidance.LLMatcher.grammar_from_lark('%llguidance {"no_forcing": true}\n' + rules)
    if len(rules) > _LARGEST_WITHOUT_TRIAL and not trial.survives(text):
        raise UnusableError(f"it is too deep or too complex to compile in {trial.MOST_SECONDS} seconds", "unsupported")
    return text


def check(rules: str) -> None:
    failed, complaints = llguidance.LLMatcher.validate_grammar_with_warnings(grammar(rules), limits=trial.LIMITS)
    if failed:
        raise UnusableError.from_complaint(complaints[0])


def check_size(source: str) -> None:
    try:
        size = len(source.encode())
    except UnicodeEncodeError:
        raise UnusableError("it is not valid Unicode") from None
    if size > MAX_SOURCE_BYTES:
        raise UnusableError(f"it is larger than {MAX_SOURCE_BYTES} bytes", "unsupported")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    r"""As in JSON Schema, \d and \w are ASCII."""
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def one_of(*choices: str) -> str:
    return f"({' | '.join(choices)})"
