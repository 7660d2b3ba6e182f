import pytest


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.models.published import publish
    from tests.models.test_logits import LLAMA

    folder = tmp_path_factory.mktemp("llama")
    publish(folder, LLAMA)
    return folder
