"""ninfer-convert: quantize a model once, or see what it holds and needs."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..backend.operands import INTEGER_GROUPS, Format
from ..convert.conversion import SHARD_BYTES, Recipe, convert
from ..convert.destination import require_vacant
from ..convert.inspection import inspect
from ..engine.options import EngineOptions
from ..engine.startup import open_device
from ..errors import RequestError
from ..sizes import size_text
from ..weights.source import open_source
from .catalog import ENGINE, GENERAL, WEIGHTS
from .option import Group
from .options import log, run_command
from .parser import CommandParser
from .values import size

_FORMATS = ("quantize", "quantize_head", "quantize_embedding")
_SHARED = (*_FORMATS, "device", "threads")


def main(argv: Sequence[str] | None = None) -> int:
    shared = tuple(option for option in (*WEIGHTS.options, *ENGINE.options) if option.name in _SHARED)
    parser = CommandParser(
        [GENERAL, Group("quantizing", shared)],
        prog="ninfer-convert",
        usage="%(prog)s MODEL --quantize FORMAT --out DIR [flags]\n       %(prog)s --inspect MODEL [--json]",
        description="Quantize a model into a compressed-tensors checkpoint, or describe one.",
    )
    add = parser.add_argument_group("converting").add_argument
    add("--out", metavar="DIR", help="a new or empty folder for the checkpoint")
    groups = "weights for each integer scale: 32, 64 or 128 (default: 64 for int4, 128 for int8)"
    add("--group-size", type=int, choices=INTEGER_GROUPS, metavar="N", help=groups)
    add("--no-search", action="store_true", help="round plainly, which is faster and less exact")
    add("--shard-size", type=size, default=SHARD_BYTES, metavar="SIZE", help="of a safetensors file (default: 4GiB)")
    add = parser.add_argument_group("inspecting").add_argument
    add("--inspect", action="store_true", help="show parts, formats, bytes and the GPU memory needed")
    add("--json", action="store_true", help="the same as JSON")
    return run_command(parser, _run, argv)


def _run(args: argparse.Namespace) -> None:
    options = EngineOptions(**{name: value for name in _SHARED if (value := getattr(args, name)) is not None})
    if not args.inspect:
        _convert(args, options)
    elif args.out is not None:
        raise RequestError("--inspect writes nothing, so it takes no --out")
    else:
        inspection = inspect(open_source(args.model), args.model, options)
        print(inspection.json() if args.json else inspection.text())


def _convert(args: argparse.Namespace, options: EngineOptions) -> None:
    format, head, embedding = (Format[name.upper()] if (name := getattr(args, key)) else None for key in _FORMATS)
    if format is None or not args.out:
        raise RequestError("give --quantize FORMAT and --out DIR to convert, or --inspect")
    if args.json:
        raise RequestError("--json needs --inspect")
    if args.group_size and not any(each and each.has_integer_codes for each in (format, head, embedding)):
        raise RequestError("--group-size is for int4 and int8")
    folder = Path(os.path.expanduser(args.out))
    require_vacant(folder)  # before any download
    recipe = Recipe(format, head, embedding, args.group_size, not args.no_search, args.shard_size)
    with _interruptible(), open_device(options) as device:
        nbytes = convert(open_source(args.model), recipe, folder, device)
    log.info("Wrote %s of weights to %s", size_text(nbytes), folder)


@contextmanager
def _interruptible() -> Iterator[None]:
    """`kill` and a closed terminal then clean up as Ctrl-C does. What nohup has ignored stays ignored."""
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


if __name__ == "__main__":
    sys.exit(main())
