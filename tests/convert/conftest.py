import pytest

from .models import LLAMA, QWEN, write_model


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("qwen"), QWEN)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"), LLAMA)
