"""What every test folder shares: the backends and the optional test data."""

import functools
import os
from pathlib import Path

import pytest

from ninfer.backend.device import cuda_device_count
from ninfer.errors import DeviceError


@functools.cache
def why_no_gpu():
    try:
        return None if cuda_device_count() else "no CUDA device was found"
    except DeviceError as error:
        return str(error)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(f"needs a GPU: {why_no_gpu()}")


@pytest.fixture(scope="session", params=["cpu", pytest.param(0, id="gpu", marks=pytest.mark.gpu)])
def backend(request):
    """What `Device` and `Engine` take as their device."""
    return request.param


@pytest.fixture(scope="session")
def test_data():
    """The folder with the trained test models (models/) and the real checkpoints' configs (data/)."""
    folder = os.environ.get("NINFER_TEST_DATA")
    if not folder:
        pytest.skip("NINFER_TEST_DATA is not set")
    return Path(folder).resolve()
