import pytest

from ninfer.backend.device import Device
from ninfer.selftest.rig import Rig


@pytest.fixture(scope="package")
def rigs():
    """The reference, and a device to hold against it."""
    with Device("cpu", processors=1) as reference, Device("cpu", processors=1) as tested:
        yield Rig(reference, is_reference=True), Rig(tested)
