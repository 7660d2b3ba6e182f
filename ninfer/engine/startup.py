"""From options and a source to a loaded model: choose the device, plan, and only then allocate."""

import logging

from ..backend.device import Device, cuda_device_count
from ..backend.operands import Format
from ..errors import DeviceError
from ..models.architectures import builder_for
from ..models.config import Config
from ..weights.loader import Loader
from ..weights.source import Source
from .options import EngineOptions
from .plan import Plan, plan_memory
from .workspace import Workspace

log = logging.getLogger("ninfer")


def open_device(options: EngineOptions) -> Device:
    if options.device != "cpu":
        try:
            return _open_gpu(0 if options.device == "auto" else options.device, options)
        except DeviceError as error:
            if options.device != "auto":
                raise
            log.info("Using the CPU: %s", error)
    return Device("cpu", processors=options.threads, portable=options.portable_kernels)


def _open_gpu(ordinal: int, options: EngineOptions) -> Device:
    count = cuda_device_count()
    if not 0 <= ordinal < count:
        raise DeviceError(f"there is no GPU {ordinal}; this machine has {count}")
    device = Device(ordinal, portable=options.portable_kernels)
    if not device.cublaslt:
        log.warning("cuBLASLt was not found, so prefill is slower; install the nvidia-cublas package")
    return device


def load_model(
    device: Device, source: Source, options: EngineOptions, token_count: int | None = None
) -> tuple[Plan, Workspace]:
    config = Config.of_text_model(source.config)
    build = builder_for(config)
    loader = Loader(device, source.open_checkpoint(), Format[options.quantize.upper()] if options.quantize else None)
    model = build(config, loader)
    plan, workspace = plan_memory(model, loader, options, min(token_count or model.head.outputs, model.head.outputs))
    for line in (f"{source.name} on {device.name}", *plan.describe()):
        log.info("%s", line)
    workspace.commit()
    loader.load(workspace.scratch)
    return plan, workspace
