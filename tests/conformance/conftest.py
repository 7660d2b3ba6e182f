import pytest

from tests.server.harness import ninfer_serve

from .conversations import MODEL, ChatCompletions, Messages, Responses

FLAGS = "--device cpu --max-context 4096 --temperature 0 --presence-penalty 0 --spec mtp --spec-length-policy fixed"


@pytest.fixture(scope="package")
def model(test_data):
    return test_data / "models/tiny-qwen3.5"


@pytest.fixture(scope="package")
def url(model):
    with ninfer_serve(model, "--model-id", MODEL, *FLAGS.split()) as (_, url):
        yield url


@pytest.fixture(params=["whole", "streamed"])
def streamed(request):
    return request.param == "streamed"


@pytest.fixture(params=[ChatCompletions, Responses, Messages])
def api(request):
    return request.param


@pytest.fixture
def chat(api, url, streamed):
    conversation = api(url, streamed)
    with conversation.client:
        yield conversation
