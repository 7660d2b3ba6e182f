import pytest

from ninfer_server.api.app import App
from ninfer_server.api.context import Context
from tests.chat.fakes import ScriptedCore, scripted_service, write_checkpoint

from .harness import serving


@pytest.fixture
def core():
    return ScriptedCore("Hm.\n</think>\n\nHi 🦊<|im_end|>")


@pytest.fixture
def app(tmp_path, core):
    with scripted_service(write_checkpoint(tmp_path), core) as service:
        yield App(Context(service, "org/model"))


@pytest.fixture
def port(app):
    with serving(app) as port:
        yield port
