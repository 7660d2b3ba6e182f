import anthropic
import pytest

from tests.chat.fakes import PATIENCE
from tests.chat.scripted import thought

from ..harness import scripted_server


@pytest.fixture(scope="module")
def shared_server():
    with scripted_server() as served:
        yield served


@pytest.fixture
def served(shared_server):
    core = shared_server.core
    core.__init__(thought("Hm.") + "Hi 🦊")
    core.refusal = None
    return shared_server


@pytest.fixture(scope="module")
def client(shared_server):
    with anthropic.Anthropic(base_url=shared_server.url, api_key="unused", max_retries=0, timeout=PATIENCE) as client:
        yield client
