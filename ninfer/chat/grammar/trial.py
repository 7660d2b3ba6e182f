"""Compiles a large grammar in a process of its own first.

llguidance recurses without a limit, so a long chain of references overflows its stack, and some patterns keep it busy
for minutes. Neither can be caught in the process where it happens. This file is also that process's program, and it
imports nothing of ours, so that it starts in a moment.
"""

import resource
import subprocess
import sys
from types import SimpleNamespace

import llguidance

MOST_SECONDS = 5  # of processor time

_STACK_BYTES = 2 << 20  # the least that glibc gives a thread by default
_MEMORY_BYTES = 4 << 30

LIMITS = llguidance.LLParserLimits(
    # Ten times the defaults: an enum of thousands of values, or hundreds of tools, are real use.
    max_items_in_row=20_000,
    initial_lexer_fuel=10_000_000,
    verbose_errors=False,
)


def survives(grammar: str) -> bool:
    """Whether llguidance comes to a verdict on the grammar, good or bad."""
    trial = subprocess.run([sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, check=False)
    if trial.returncode > 0:
        raise RuntimeError(f"the trial of a grammar failed: {trial.stderr.decode(errors='replace')}")
    return trial.returncode == 0


class _Bytes(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _main() -> None:
    for limit, most in (
        (resource.RLIMIT_CPU, MOST_SECONDS),
        (resource.RLIMIT_STACK, _STACK_BYTES),
        (resource.RLIMIT_AS, _MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
    spellings = _Bytes(
        tokens=[*(bytes([byte]) for byte in range(256)), b"\xff<end>"], eos_token_id=256, bos_token_id=None
    )
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(spellings))
    llguidance.LLMatcher(tokenizer, sys.stdin.buffer.read().decode(), log_level=0, limits=LIMITS).compute_bitmask()


if __name__ == "__main__":
    _main()
