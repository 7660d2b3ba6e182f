"""Chooses what each dense matrix's activations are rounded to in prefill."""

import logging
from functools import cache

from ..backend.device import Device
from ..backend.narrowing import Narrowing
from ..backend.operands import Format
from ..errors import DeviceError, RequestError
from ..models.layers import most_wide_rows
from .narrow_check import find_fault
from .options import Activations
from .plan import Plan

log = logging.getLogger("ninfer")

_FALLBACKS = {Narrowing.NVFP4: Narrowing.FP8, Narrowing.FP8: Narrowing.WIDE, Narrowing.INT8: Narrowing.WIDE}


class ActivationPolicy:
    def __init__(self, device: Device, wish: Activations) -> None:
        """Raises DeviceError if the device cannot do what is wished for."""
        self._device, self._wish = device, wish
        self._is_sound = cache(self._check)
        self._has_seen_nvfp4 = False
        eight_bits = Narrowing.INT8 if Narrowing.FP8.obstacle(device) else Narrowing.FP8
        self._wished = {"a8": eight_bits, "a8-int8": Narrowing.INT8, "a4": Narrowing.NVFP4}.get(wish, Narrowing.WIDE)
        if obstacle := self._wished.obstacle(device):
            remedy = "a16" if eight_bits.obstacle(device) else "a8 or a16"
            raise DeviceError(f"--activations {wish} cannot run here: {obstacle}; use {remedy}")

    def choose(self, format: Format, calibrated_bits: int) -> Narrowing:
        """For a matrix whose checkpoint allows activations of so few bits. Each type is checked on its first use."""
        self._has_seen_nvfp4 |= format is Format.NVFP4
        narrowing = self._calibrated(format, calibrated_bits) if self._wish == "auto" else self._wished
        if narrowing is Narrowing.NVFP4 and format is not Format.NVFP4:
            narrowing = Narrowing.FP8
        while narrowing and (narrowing.obstacle(self._device) or not self._is_sound(narrowing)):
            narrowing = _FALLBACKS[narrowing]
        return narrowing

    def review(self, plan: Plan) -> None:
        """Says where a wish comes to less than it seems to."""
        if self._wished is Narrowing.NVFP4 and not self._has_seen_nvfp4:
            message = "--activations a4 needs dense matrices in NVFP4, and there are none; use a8, or --quantize nvfp4"
            raise RequestError(message, "activations")
        if self._wished and plan.limits.chunk <= (wide_rows := most_wide_rows(self._device)):
            message = "--activations %s has no effect, since it takes chunks of more than %d tokens and these have %d"
            log.warning(message, self._wish, wide_rows, plan.limits.chunk)
        elif self._wished and not self._device.is_gpu:
            log.warning("The CPU only emulates --activations %s, which makes it no faster", self._wish)

    def _calibrated(self, format: Format, bits: int) -> Narrowing:
        """Other formats would have their weights rounded again, which no calibration has allowed for."""
        if not self._device.is_gpu:
            return Narrowing.WIDE
        if format is Format.NVFP4 and bits <= 4:
            return Narrowing.NVFP4
        return Narrowing.FP8 if format is Format.FP8 and bits <= 8 else Narrowing.WIDE

    def _check(self, narrowing: Narrowing) -> bool:
        if fault := find_fault(self._device, narrowing):
            log.warning(
                "%s activations failed their check on the %s, so prefill uses wider ones: %s. "
                "Please report this, with the output of ninfer-bench --self-test",
                *(narrowing.name, self._device.name, fault),
            )
        return not fault
