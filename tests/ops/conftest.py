"""The devices that every op is tested on."""

import numpy as np
import pytest

from ninfer.backend.device import Device

from .rig import Rig

DEVICES = {
    "cpu": {"which": "cpu"},
    "cpu-portable": {"which": "cpu", "portable": True, "processors": 3},
    "gpu": {"which": 0},
    "gpu-portable": {"which": 0, "portable": True},
}

# For tests marked `matmul_devices`: how the GPU divides a matmul depends on these.
MATMUL_DEVICES = {
    "gpu-streaming": {"which": 0, "cublaslt": False},
    "gpu-7-processors": {"which": 0, "processors": 7},
    "gpu-82-processors": {"which": 0, "processors": 82, "portable": True},
}


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        wanted = DEVICES | (MATMUL_DEVICES if metafunc.definition.get_closest_marker("matmul_devices") else {})
        params = [pytest.param(name, marks=[pytest.mark.gpu] if name.startswith("gpu") else []) for name in wanted]
        metafunc.parametrize("device", params, indirect=True)


@pytest.fixture(scope="session")
def open_devices():
    devices = {}
    yield devices
    for device in devices.values():
        device.close()


@pytest.fixture
def device(request, open_devices):
    if request.param not in open_devices:
        open_devices[request.param] = Device(**(DEVICES | MATMUL_DEVICES)[request.param])
    return open_devices[request.param]


@pytest.fixture
def rig(device):
    rig = Rig(device)
    yield rig
    rig.release()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
