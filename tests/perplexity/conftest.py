import json

import pytest

from ninfer.cli.perplexity import main
from tests.models.test_logits import LLAMA

from .samples import PROSE, write_model


@pytest.fixture
def score(capsys):
    """Runs the command, and returns its JSON."""

    def run(*arguments, device="cpu"):
        status = main([*map(str, arguments), "--device", str(device), "--json"])
        output = capsys.readouterr()
        assert status == 0, output.err
        return json.loads(output.out)

    return run


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "keeper.txt"
    path.write_bytes(PROSE.encode())
    return path


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_model(folder, LLAMA)
    return folder
