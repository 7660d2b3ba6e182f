"""A GPU that cannot be used is explained, and a machine without one is not scolded."""

import logging
import runpy
from pathlib import Path

import pytest

from ninfer.engine import startup
from ninfer.engine.options import EngineOptions
from ninfer.errors import DeviceError
from ninfer.host.gpus import Presence, find_gpus

CARD = {"sys/bus/pci/devices/0000:01:00.0/vendor": "0x10de\n", "sys/bus/pci/devices/0000:01:00.0/class": "0x030000\n"}
DRIVER = {"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.183.01  Sun May 12 2024\n"}
OTHER_DEVICES = {
    "sys/bus/pci/devices/0000:00:02.0/vendor": "0x8086\n",
    "sys/bus/pci/devices/0000:00:02.0/class": "0x030000\n",
    "sys/bus/pci/devices/0000:00:03.0/vendor": "0x10de\n",
    "sys/bus/pci/devices/0000:00:03.0/class": "0x060400\n",
}
# As the native library words them.
CPU_BUILD = "this build of NInfer has no CUDA code"
NO_DRIVER = "no NVIDIA driver is installed"
OLD_DRIVER = "CUDA could not find a GPU: CUDA driver version is insufficient for CUDA runtime version"
NO_DEVICE = "CUDA could not find a GPU: no CUDA-capable device is detected"
NO_CODE = "this build of NInfer has no code for the {}; reinstall it with CUDA_ARCH={}"


@pytest.fixture
def machine(tmp_path, monkeypatch, caplog):
    """Gives the machine these files, and a CUDA that fails so. Returns the level and the text of what is logged."""

    def start(files, complaint, visible=None):
        def fail(*_):
            raise DeviceError(complaint)

        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(startup, "find_gpus", lambda: find_gpus(tmp_path))
        monkeypatch.setattr(startup, "_open_gpu", fail)
        monkeypatch.setattr(startup, "cuda_device_count", (lambda: 1) if "no code for" in complaint else fail)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        with caplog.at_level(logging.INFO, "ninfer"), startup.open_device(EngineOptions()) as device:
            assert not device.is_gpu
        [record] = [record for record in caplog.records if "the CPU" in record.message]
        return record.levelno, record.message

    return start


@pytest.mark.parametrize(
    ("files", "complaint", "visible", "words"),
    [
        (CARD | DRIVER, CPU_BUILD, None, "no CUDA code; install it again on this machine"),
        ({"dev/nvidia3": ""}, CPU_BUILD, None, "no CUDA code"),
        ({"usr/lib/wsl/lib/libcuda.so.1": ""}, OLD_DRIVER, None, "the driver is too old"),
        (CARD | DRIVER, OLD_DRIVER, None, "driver 535.183.01 is too old"),
        (CARD, NO_DRIVER, None, "no NVIDIA driver is installed; install"),
        (CARD | DRIVER, NO_DRIVER, None, "--gpus all"),
        ({}, NO_CODE.format("NVIDIA A100", 80), None, "reinstall it with CUDA_ARCH=80"),
        (CARD, NO_CODE.format("Tesla T4", 75), None, "the Tesla T4 is too old"),
        (CARD | DRIVER, NO_DEVICE, "7", "CUDA_VISIBLE_DEVICES is 7"),
    ],
)
def test_an_unusable_gpu_is_explained(machine, files, complaint, visible, words):
    level, text = machine(files, complaint, visible)
    assert level == logging.WARNING and words in text
    with pytest.raises(DeviceError, match=f"^cannot use GPU 0: .*{words}"):
        startup.open_device(EngineOptions(device=0))


@pytest.mark.parametrize("complaint", [CPU_BUILD, NO_DRIVER, NO_DEVICE])
@pytest.mark.parametrize("files", [{}, OTHER_DEVICES])
def test_a_machine_without_one_gets_no_advice(machine, files, complaint):
    assert machine(files, complaint) == (logging.INFO, "Using the CPU: this machine has no NVIDIA GPU")


@pytest.mark.parametrize("visible", ["", "-1"])
def test_nor_does_a_user_who_has_hidden_it(machine, visible):
    assert machine(CARD, NO_DEVICE, visible) == (logging.INFO, "Using the CPU: CUDA_VISIBLE_DEVICES hides every GPU")


@pytest.mark.parametrize(
    ("has_gpu", "reason"),
    [(False, "this machine has no NVIDIA GPU"), (True, "the GPU cannot be used (this build")],
)
def test_the_serve_script_blames_the_build_only_if_there_is_a_gpu(monkeypatch, has_gpu, reason):
    def fail(*_, **__):
        raise DeviceError("this build of NInfer has no CUDA code")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("ninfer.backend.device.Device", fail)
    monkeypatch.setattr(startup, "cuda_device_count", fail)
    monkeypatch.setattr(startup, "find_gpus", lambda: Presence(has_gpu))
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/pick_model.py"))
    assert script["pick"](EngineOptions())[1].startswith(reason)
