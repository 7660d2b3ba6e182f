"""ninfer-tune: measures this machine with a model, and writes the best settings for --config."""

import argparse
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, get_args

from ..errors import RequestError
from ..tune.report import Report
from ..tune.sweep import Setting
from ..tune.tuner import PROBES, Tuner
from ..weights.source import open_source
from .catalog import BENCH
from .options import engine_options, run_command
from .parser import CommandParser
from .values import FILE, TIME_WITH_UNIT, choice, fraction, positive

log = logging.getLogger("ninfer")
_KEYS = {option.name: option.key for group in BENCH for option in group.options if option.key}


def main(argv: Sequence[str] | None = None) -> int:
    description = "Measure this machine with a model, and write the best settings as a file for --config."
    parser = CommandParser(BENCH, {"spec": "none"}, prog="ninfer-tune", description=description)
    add = parser.add_argument_group("tuning", "A LIST is like 1,2,3, or 'none'.").add_argument
    add("--output", type=FILE.parse, default="ninfer-tune.toml", metavar="FILE", help="to write (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace that file if it exists")
    add("--time-limit", type=_limit, default="120s", metavar="TIME", help="after loading (default: %(default)s)")
    for flag, setting, parse in (
        ("--sweep-threads", "threads", positive),
        ("--sweep-shares", "host_expert_share", fraction),
        ("--sweep-chunks", "prefill_chunk", positive),
    ):
        help = f"values of --{setting.replace('_', '-')} to try"
        add(flag, dest=f"sweep_{setting}", type=_list_of(parse), metavar="LIST", help=help)
    probes = _list_of(choice(PROBES).parse)
    add("--probes", type=probes, default=",".join(PROBES), metavar="LIST", help="to measure (default: %(default)s)")
    add("--json", action="store_true", help="print JSON instead of a table")
    return run_command(parser, _run, argv)


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [] if text == "none" else [parse(item.strip()) for item in text.split(",")]


def _limit(text: str) -> float:
    if not (seconds := float(TIME_WITH_UNIT.parse(text))):
        raise argparse.ArgumentTypeError("must be more than 0")
    return seconds


def _run(args: argparse.Namespace) -> None:
    path = Path(os.path.expanduser(args.output))
    _check_output(path, args)
    wishes = {name: values for name in get_args(Setting) if (values := getattr(args, f"sweep_{name}")) is not None}
    with closing(Tuner(open_source(args.model), engine_options(args), wishes)) as tuner:
        try:
            with _interrupted_by_sigterm():
                tuner.run(args.time_limit, args.probes)
        finally:  # and before the engine closes, which waits for its steps
            _deliver(tuner.report, path, args)
    if not tuner.report.has_compared:
        raise RequestError(f"--time-limit {args.time_limit:g}s is too short to compare anything; no file was written")


def _check_output(path: Path, args: argparse.Namespace) -> None:
    """So that a refusal does not wait for the trials."""
    if os.path.isdir(path):
        raise RequestError(f"--output {path} is a folder")
    if os.path.isfile(path) and args.config and os.path.samefile(path, args.config.expanduser()):
        raise RequestError(f"{path} is the --config file, whose other settings would be lost; choose another --output")
    if os.path.lexists(path) and not _may_replace(path, args):
        raise RequestError(f"{path} exists; choose another --output, or add --overwrite")
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.exists(path) and not os.path.isdir(folder):
        raise RequestError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise RequestError(f"cannot write {path}: permission denied")


def _may_replace(path: Path, args: argparse.Namespace) -> bool:
    return args.overwrite or path.is_char_device() or path.is_fifo()


@contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _deliver(report: Report, path: Path, args: argparse.Namespace) -> None:
    """The file and stdout each get the result even if the other fails."""
    written = None
    try:
        if report.has_compared:
            with path.open("w" if _may_replace(path, args) else "x", encoding="utf-8") as file:
                file.write(_as_toml(report, args))
            written = str(path)
    except OSError as error:
        raise RequestError(f"cannot write {path}: {error.strerror}") from None
    finally:
        print(
            json.dumps(report.for_json() | {"output": written}, indent=2) if args.json else report.table(), flush=True
        )
    if written:
        settings = ", ".join(f"{_KEYS[name]} = {value}" for name, value in report.settings.items())
        log.info("Wrote %s: %s", path, settings or "the automatic settings stand")


def _as_toml(report: Report, args: argparse.Namespace) -> str:
    given = [name for name in args.given if name in _KEYS and name not in ("model", "log_level", *get_args(Setting))]
    comments = [f"By ninfer-tune, for {report.model} on {report.device}."]
    comments += [f"Measured with {_KEYS[name]} = {getattr(args, name)}" for name in given]
    comments += [f"{_KEYS[sweep.setting]}: {report.verdict(sweep)}." for sweep in report.sweeps]
    lines = [f"# {comment if comment.isprintable() else ascii(comment)}" for comment in comments]
    tables: dict[str, list[str]] = {}
    for setting, value in report.settings.items():
        table, _, key = _KEYS[setting].partition(".")
        tables.setdefault(table, []).append(f"{key} = {value}")
    for table, entries in tables.items():
        lines += ["", f"[{table}]", *entries]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sys.exit(main())
