import pytest

from tests.chat.scripted import thought

from .harness import scripted_server


@pytest.fixture
def served():
    with scripted_server(thought("Hm.") + "Hi 🦊") as served:
        yield served
