"""From options and a source to a loaded model: choose the device, plan, and only then allocate."""

import logging
from itertools import product

from ..backend.device import Device, cuda_device_count
from ..backend.operands import Format
from ..errors import DeviceError
from ..host.placed_device import PlacedDevice
from ..models.architectures import builder_for
from ..models.config import Config
from ..models.decoder import Decoder
from ..models.formats import StateFormats
from ..models.rope import with_yarn
from ..weights.loader import Loader, Tables
from ..weights.scheme import Scheme
from ..weights.source import Source
from .options import EngineOptions
from .plan import Plan, plan_memory
from .speculation import NO_DRAFTS, open_drafter, with_copies_alone, with_drafter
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
    return PlacedDevice("cpu", threads=options.threads, affinity=options.affinity, portable=options.portable_kernels)


def _open_gpu(ordinal: int, options: EngineOptions) -> Device:
    count = cuda_device_count()
    if not 0 <= ordinal < count:
        raise DeviceError(f"there is no GPU {ordinal}; this machine has {count}")
    device = PlacedDevice(ordinal, affinity=options.affinity, portable=options.portable_kernels, sync=options.cuda_sync)
    if not device.cublaslt:
        log.warning("cuBLASLt was not found, so prefill is slower; install the nvidia-cublas package")
    return device


def load_model(
    device: Device, source: Source, options: EngineOptions, token_count: int | None = None
) -> tuple[Plan, Workspace]:
    plan, workspace, loader = _plan_model(device, source, options, token_count)
    for line in (f"{source.name} on {device.name}", *plan.describe(), *device.describe_placement()):
        log.info("%s", line)
    workspace.commit()
    loader.load(workspace.scratch)
    if head := workspace.speculation.head:
        head.load(workspace.scratch)
    return plan, workspace


def _plan_model(
    device: Device, source: Source, options: EngineOptions, token_count: int | None
) -> tuple[Plan, Workspace, Loader]:
    """With the best strategy that the options allow and, under `auto`, that fits."""
    config = Config.of_text_model(source.config)
    if options.yarn_factor is not None:
        config = with_yarn(config, options.yarn_factor)
    build, drafter = builder_for(config), open_drafter(source, options)
    Scheme.of(source.config)  # refuses an unknown one before the download
    checkpoint = source.open_checkpoint()
    formats = StateFormats.named(options.kv_dtype, options.linear_state_dtype)

    def lay_out(on_host: bool) -> tuple[Loader, Decoder]:
        tables = Tables(_format(options.quantize_embedding), _format(options.quantize_head), on_host)
        loader = Loader(device, checkpoint, _format(options.quantize), tables)
        return loader, build(config, loader, formats)

    # Moving the embedding costs next to nothing, so that is tried before a strategy is given up.
    places = {"auto": (False, True), "device": (False,), "host": (True,)}[options.embedding_memory]
    loader, model = lay_out(places[0])
    token_count = min(token_count or model.head.outputs, model.head.outputs)
    drafting = with_drafter(drafter, config, loader, model, options, token_count)
    copying = with_copies_alone(options) if options.copies else None
    best, *lesser = filter(None, [drafting, copying, NO_DRAFTS])
    places = places[:1] if model.embedding is model.head else places
    _, *fallbacks = product([best, *lesser] if options.spec == "auto" else [best], places)
    strategy, has_best = best, True
    while True:
        try:
            plan, workspace = plan_memory(model, loader, options, token_count, strategy)
            break
        except DeviceError:
            if not fallbacks:
                raise
        strategy, on_host = fallbacks.pop(0)
        has_best = strategy is best
        loader, model = lay_out(on_host)  # afresh, without the drafter's weights
        if strategy is drafting:
            strategy = with_drafter(drafter, config, loader, model, options, token_count) or NO_DRAFTS
    if not has_best:
        left_out = f"the {best.speculation.drafter.kind} drafter" if best.speculation.drafter else "copy drafts"
        log.warning("There is too little memory for %s; running without", left_out)
    return plan, workspace, loader


def _format(name: str | None) -> Format | None:
    return Format[name.upper()] if name else None
