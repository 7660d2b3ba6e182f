"""What the commands share: each flag is declared here once, and every command starts and fails the same way."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Literal

from ..engine.options import CHOICES, EngineOptions
from ..errors import NInferError, RequestError

BUDGET_VARIABLE = "NINFER_VRAM_BUDGET_MIB"
_UNITS = {"": 1, "b": 1, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}
_LOG_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "off": logging.CRITICAL + 1,
}


def size(text: str) -> int:
    """Bytes, from a spelling such as 4096, 512MiB or 22.5GiB."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([a-z]*)", text.lower())
    if not match or match[2] not in _UNITS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512MiB or 24GiB")
    return int(float(match[1]) * _UNITS[match[2]])


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if count(text) == 0:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _positive_or_auto(text: str) -> int | None:
    return None if text == "auto" else positive(text)


def _size_or_auto(text: str) -> int | None:
    return None if text == "auto" else size(text)


def _device(text: str) -> Literal["auto", "cpu"] | int:
    if text.isdecimal():
        return int(text)
    if text not in ("auto", "cpu"):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, cpu or the number of a GPU")
    return "auto" if text == "auto" else "cpu"


def add_engine_options(
    parser: argparse.ArgumentParser,
    *,
    lanes: int = 1,
    queue: int | None = None,
    spec: str = "auto",
    prefix_reuse: bool = False,
    kv_dtype: str = "bf16",
) -> None:
    """Add MODEL, --log-level, and a flag for each field of EngineOptions."""
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face folder, a hub id, or random:SHAPE[:FORMAT]")
    parser.add_argument("--log-level", choices=_LOG_LEVELS, default="info", help="default: info")
    add = parser.add_argument_group("engine").add_argument
    add("--device", type=_device, metavar="auto|cpu|N", help="default: a GPU if there is one")
    add("--quantize", choices=CHOICES["quantize"], help="convert BF16 weights while loading")
    add("--quantize-head", choices=CHOICES["quantize_head"], help="the same, for the output head")
    add("--quantize-embedding", choices=CHOICES["quantize_embedding"], help="the same, for the embedding")
    add("--embedding-memory", choices=CHOICES["embedding_memory"], help="auto takes the host's when memory is short")
    add("--vision", action=argparse.BooleanOptionalAction, help="load the vision tower")
    add("--max-context", type=_positive_or_auto, metavar="N", help="tokens a request (default: the most that fits)")
    add("--kv-capacity", type=_positive_or_auto, metavar="N", help="tokens in the pool that all lanes share")
    add("--context-capacity", type=_size_or_auto, metavar="SIZE", help="instead, device memory for KV and state")
    add("--kv-dtype", choices=CHOICES["kv_dtype"], help=f"how keys and values are stored (default: {kv_dtype})")
    add("--linear-state-dtype", choices=CHOICES["linear_state_dtype"], help="the recurrent state (default: fp32)")
    add("--yarn-factor", type=float, metavar="F", help="stretch the model's context F times with YaRN")
    add("--max-concurrency", type=positive, metavar="N", help=f"lanes: requests that run at once (default: {lanes})")
    add("--max-pending-requests", type=count, metavar="N", help=f"requests that may wait (default: {queue or 'any'})")
    add("--prefill-chunk", type=_positive_or_auto, metavar="N", help="prompt tokens read in one step")
    add("--vram-budget", type=size, metavar="SIZE", help="device memory to stay within (default: all that is free)")
    add("--memory-headroom", type=size, metavar="SIZE", help="device memory left out of the plan (default: 512MiB)")
    add("--cuda-graph", action=argparse.BooleanOptionalAction, help="replay decode steps as graphs (default: on)")
    add("--portable-kernels", action=argparse.BooleanOptionalAction, help="use only the kernels that every GPU runs")
    add("--threads", type=_positive_or_auto, metavar="N", help="threads of the CPU backend")

    add = parser.add_argument_group("speculative decoding").add_argument
    add("--spec", choices=CHOICES["spec"], help=f"auto takes the best drafter that is present (default: {spec})")
    add("--draft-tokens", type=int, metavar="N", help="the most drafts a round: 1-7 for mtp, 1-15 for the others")
    add("--draft-model", metavar="DIR|HUB_ID", help="a DFlash or DFlash2 drafter that was made for MODEL")
    add("--draft-quantize", choices=CHOICES["draft_quantize"], help="convert the drafter's weights (default: nvfp4)")
    add(
        "--proposal-head", choices=CHOICES["proposal_head"], help="optimized drafts from a shortlist (default: for MTP)"
    )
    add("--spec-length-policy", choices=CHOICES["spec_length_policy"], help="adaptive, the default, drafts what pays")
    add("--copy-drafts", action=argparse.BooleanOptionalAction, help="beside a drafter (default: on under --spec auto)")

    add = parser.add_argument_group("prefix reuse").add_argument
    reuse = "on" if prefix_reuse else "off"
    add("--prefix-reuse", action=argparse.BooleanOptionalAction, help=f"resume from earlier prompts (default: {reuse})")
    add("--checkpoint-interval", type=positive, metavar="N", help="tokens between resume points (default: 8192)")
    add("--host-cache-capacity", type=_size_or_auto, metavar="SIZE", help="host memory for prefixes; 0 for none")
    add("--disk-cache", metavar="DIR", help="also keep prefixes here, across restarts")
    add("--disk-cache-capacity", type=_size_or_auto, metavar="SIZE", help="the most that --disk-cache holds")
    parser.set_defaults(
        max_concurrency=lanes, max_pending_requests=queue, spec=spec, prefix_reuse=prefix_reuse, kv_dtype=kv_dtype
    )


def engine_options(args: argparse.Namespace) -> EngineOptions:
    chosen = {field.name: getattr(args, field.name) for field in fields(EngineOptions)}
    if args.vram_budget is None and (mebibytes := os.environ.get(BUDGET_VARIABLE)):
        if not mebibytes.isdecimal():
            raise RequestError(f"{BUDGET_VARIABLE} must be a whole number of MiB, not {mebibytes!r}", BUDGET_VARIABLE)
        chosen["vram_budget"] = int(mebibytes) << 20
    return EngineOptions(**{name: value for name, value in chosen.items() if value is not None})


def run_command(
    parser: argparse.ArgumentParser, body: Callable[[argparse.Namespace], None], argv: Sequence[str] | None = None
) -> int:
    """Parse the flags, log to stderr and run `body`. Return the exit status; a foreseen failure prints one line."""
    args = parser.parse_args(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ninfer").setLevel(_LOG_LEVELS[args.log_level])
    try:
        body(args)
    except NInferError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
