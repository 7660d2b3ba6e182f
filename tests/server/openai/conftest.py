import openai
import pytest

from tests.chat.scripted import thought
from tests.server.harness import scripted_server


@pytest.fixture
def server():
    with scripted_server(thought("Hm.") + "Hi 🦊", max_context=20_000) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client
