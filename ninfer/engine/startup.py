"""From options and a source to a loaded model: choose the device, plan, and only then allocate."""

import logging
import os
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from ..backend.device import Device, cuda_device_count
from ..backend.operands import Format
from ..errors import DeviceError
from ..host.gpus import explain, find_gpus
from ..host.placed_device import PlacedDevice, place_expert_workers
from ..models import vision
from ..models.architectures import builder_for
from ..models.config import Config
from ..models.decoder import Decoder
from ..models.formats import StateFormats
from ..models.rope import with_yarn
from ..models.vision_config import VisionConfig
from ..weights.loader import Loader, Tables
from ..weights.scheme import Scheme
from ..weights.source import Source
from .activations import ActivationPolicy
from .hosting import plan_host
from .offloading import is_offload_asked_for
from .options import EngineOptions
from .plan import Plan
from .planner import plan_memory
from .speculation import NO_DRAFTS, open_drafter, with_copies_alone, with_drafter
from .workspace import Workspace

log = logging.getLogger("ninfer")


class _Residence(NamedTuple):
    """Which weights are kept off the device."""

    host_embedding: bool
    offloads: bool = False  # the routed experts


def open_device(options: EngineOptions) -> Device:
    if options.device != "cpu":
        try:
            return _open_gpu(0 if options.device == "auto" else options.device, options)
        except DeviceError as error:
            is_present, reason = diagnose(str(error))
            if options.device != "auto":
                raise DeviceError(f"cannot use GPU {options.device}: {reason}") from None
            if is_present:
                log.warning("The GPU cannot be used, so NInfer runs on the CPU, far more slowly: %s", reason)
            else:
                log.info("Using the CPU: %s", reason)
    return PlacedDevice("cpu", threads=options.threads, affinity=options.affinity, portable=options.portable_kernels)


def diagnose(complaint: str) -> tuple[bool, str]:
    """Whether there is a GPU that was meant to be used, and why it is not."""
    visible, presence = os.environ.get("CUDA_VISIBLE_DEVICES"), find_gpus()
    if visible in ("", "-1"):
        return False, "CUDA_VISIBLE_DEVICES hides every GPU"
    if presence.has_gpu or _sees_a_gpu():
        return True, explain(complaint, presence) + (f" (CUDA_VISIBLE_DEVICES is {visible})" if visible else "")
    return False, "this machine has no NVIDIA GPU"


def _sees_a_gpu() -> bool:
    try:
        return cuda_device_count() > 0
    except DeviceError:
        return False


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
    """Close the workspace before the device."""
    plan, workspace, loader = plan_model(device, source, options, token_count)
    offload = workspace.offload
    workers = place_expert_workers(device, options.threads) if offload else None
    for line in (f"{source.name} on {device.name}", *plan.describe(), *device.describe_placement()):
        log.info("%s", line)
    try:
        workspace.commit()
        if offload and workers:
            assert plan.experts and plan.experts.store, "the experts have no homes"
            offload.open(plan.experts.store)
            loader.load(workspace.scratch, offload.transit)
            offload.start(workers, options.host_expert_share, portable=options.portable_kernels)
            if speed := offload.link_bytes_per_second:
                log.info("  %-8s %.1f GB/s from host memory", "link", speed / 1e9)
        else:
            loader.load(workspace.scratch)
        if workspace.ngrams and plan.ngrams:  # after the experts, which gain more from what may be pinned
            workspace.ngrams.open(plan.ngrams)
        if head := workspace.speculation.head:
            head.load(workspace.scratch)
    except BaseException:
        workspace.close()
        raise
    return plan, workspace


def plan_only(source: Source, options: EngineOptions) -> Plan:
    """What a start with these options would plan. It loads nothing."""
    with open_device(options) as device:
        return plan_model(device, source, options, None)[0]


def plan_model(
    device: Device, source: Source, options: EngineOptions, token_count: int | None
) -> tuple[Plan, Workspace, Loader]:
    """With the best strategy that the options allow and, under `auto`, that fits."""
    activations = ActivationPolicy(device, options.activations)
    plan, workspace, loader = _plan_model(device, source, options, token_count, activations)
    activations.review(plan)
    return plan, workspace, loader


def _plan_model(
    device: Device, source: Source, options: EngineOptions, token_count: int | None, activations: ActivationPolicy
) -> tuple[Plan, Workspace, Loader]:
    config = Config.of_text_model(source.config)
    if options.yarn_factor is not None:
        config = with_yarn(config, options.yarn_factor)
    build, drafter = builder_for(config), open_drafter(source, options)
    Scheme.of(source.config)  # refuses an unknown one before the download
    if options.vision:
        VisionConfig.of(source)  # likewise
    checkpoint = source.open_checkpoint()
    formats = StateFormats.named(options.kv_dtype, options.linear_state_dtype)

    blank = Loader(device, checkpoint, _format(options.quantize), narrower=activations.choose)

    def lay_out(residence: _Residence) -> tuple[Loader, Decoder, vision.Tower | None]:
        tables = Tables(_format(options.quantize_embedding), _format(options.quantize_head), residence.host_embedding)
        loader = blank.afresh(tables, offloads=residence.offloads)
        return loader, build(config, loader, formats), vision.build(source, loader) if options.vision else None

    residences = _residences(options)
    loader, model, tower = lay_out(residences[0])
    if not model.mixtures:
        if is_offload_asked_for(options):
            log.warning("%s has no experts to offload, so the options for that are ignored", source.name)
            options = replace(options, expert_cache=None, host_expert_capacity=None)
            return _plan_model(device, source, options, token_count, activations)
        residences = [each for each in residences if not each.offloads]
    if not model.ngrams and (options.ngram_residency != "auto" or options.ngram_cache is not None):
        log.warning("%s has no n-gram table, so the options for that are ignored", source.name)
    if model.embedding is model.head:  # which stays on the device
        residences = list(dict.fromkeys(each._replace(host_embedding=False) for each in residences))
    token_count = min(token_count or model.head.outputs, model.head.outputs)
    drafting = with_drafter(drafter, config, loader, model, options, token_count)
    copying = with_copies_alone(options) if options.copies else None
    best, *lesser = filter(None, [drafting, copying, NO_DRAFTS])
    _, *fallbacks = product([best, *lesser] if options.spec == "auto" else [best], residences)
    strategy, has_best = best, True
    while True:
        try:
            plan, workspace = plan_memory(model, loader, options, token_count, strategy, tower)
            break
        except DeviceError:
            if not fallbacks:
                raise
        strategy, residence = fallbacks.pop(0)
        has_best = strategy is best
        loader, model, tower = lay_out(residence)  # afresh, without the drafter's weights
        if strategy is drafting:
            strategy = with_drafter(drafter, config, loader, model, options, token_count) or NO_DRAFTS
    if not has_best:
        left_out = f"the {best.speculation.drafter.kind} drafter" if best.speculation.drafter else "copy drafts"
        log.warning("There is too little memory for %s; running without", left_out)
    return plan_host(plan, workspace, options), workspace, loader


def _residences(options: EngineOptions) -> list[_Residence]:
    """From the fastest down. Each is tried before a strategy is given up, since drafts gain more than any loses."""
    on_host = {"auto": (False, True), "device": (False,), "host": (True,)}[options.embedding_memory]
    offloaded = _Residence(on_host[-1], offloads=True)  # a step reads one row of the embedding; experts use its room
    return [offloaded] if is_offload_asked_for(options) else [*map(_Residence, on_host), offloaded]


def _format(name: str | None) -> Format | None:
    return Format[name.upper()] if name else None
