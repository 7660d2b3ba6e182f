"""Runs a command only as far as its parsed arguments."""

from unittest import mock

from ninfer.cli import bench, chat, perplexity
from ninfer_server import main as serve

_COMMANDS = {
    "ninfer": (chat, "_answer", []),
    "serve": (serve, "run", []),
    "perplexity": (perplexity, "_run", ["--text", "book.txt"]),
    "bench": (bench, "_run", []),
}


def parse(command, *words):
    module, body, required = _COMMANDS[command]
    with mock.patch.object(module, body) as run:
        assert module.main([*required, *map(str, words)]) == 0
    return run.call_args.args[-1]


def refusal(command, capsys, *words):
    """The exit status, and the one line of complaint."""
    module, _, required = _COMMANDS[command]
    try:
        status = module.main([*required, *map(str, words)])
    except SystemExit as exit:
        status = exit.code
    output = capsys.readouterr()
    [line] = output.err.splitlines()
    assert output.out == ""
    return status, line
