"""What is measured, in which order, and for how long."""

import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..engine.options import EngineOptions
from ..engine.startup import plan_only
from ..errors import DeviceError, RequestError
from ..host.placed_device import read_topology
from ..weights.source import Source
from . import machine
from .clock import Deadline, OutOfTimeError
from .report import Report
from .rig import Rig
from .sweep import Run, Setting, Sweep, Value

log = logging.getLogger("ninfer")

PROBES = ("memory", "link", "disk")
_PROBES_SHARE = 0.25  # of the time limit, at most
_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
_SHORTEST_RUN, _LONGEST_RUN = 0.15, 1.0  # seconds of decoding
_VISIT_IN_RUNS = 1.5  # with the warm-up and the change of settings
_SMALLEST_CHUNK = 64
# The CPU backend's threads also read prompts, so they are tried on both kinds of work.
_PROMPT, _REPLY = 64, 16


class Tuner:
    """Making one loads the model. `report` is valid at every moment, so `run` may be interrupted.

    `wishes` has the values to try for some settings. The others get usual ones, unless the options fix them.
    """

    def __init__(self, source: Source, options: EngineOptions, wishes: Mapping[Setting, Sequence[Value]]) -> None:
        self._wishes = wishes
        self._given = options
        self._best = options
        if chunks := [int(chunk) for chunk in wishes.get("prefill_chunk", ()) if chunk]:
            own = options.prefill_chunk or plan_only(source, options).limits.chunk
            self._best, options = replace(options, prefill_chunk=own), replace(options, prefill_chunk=max(own, *chunks))
        self._rig = Rig(source, options)
        core = self._rig.core
        self._chunk = min(self._best.prefill_chunk or core.plan.limits.chunk, core.plan.limits.chunk)
        self.report = Report(source.name, core.device.name, self._given, core.plan.limits.lanes)

    def close(self) -> None:
        self._rig.close()

    def run(self, seconds: float, probes: Collection[str] = PROBES) -> None:
        deadline = Deadline(seconds)
        self.report.sweeps = sweeps = self._sweeps()
        try:
            self._probe(probes, deadline.part(_PROBES_SHARE))
            for index, sweep in enumerate(sweeps):
                with suppress(OutOfTimeError):  # a later sweep may have shorter steps
                    deadline.need()
                    self._sweep(sweep, deadline.part(1 / (len(sweeps) - index)), deadline)
                if winner := sweep.winner:
                    self._best = _with(self._best, sweep.setting, winner.value)
        finally:
            self.report.seconds = seconds - deadline.left

    # ---- The machine ----

    def _probe(self, names: Collection[str], allowance: Deadline) -> None:
        core = self._rig.core
        probes: dict[str, Callable[[Deadline], None]] = {"link": self._probe_link} if core.device.is_gpu else {}
        probes["memory"] = self._probe_memory
        if sizes := core.inspect(lambda workspace: [layer.routed.expert_bytes for layer in workspace.model.mixtures]):
            probes["disk"] = partial(self._probe_disk, max(sizes))
        for name in (name for name in probes if name in names):
            try:
                allowance.need()
                probes[name](allowance)
            except OutOfTimeError:
                log.warning("--time-limit leaves too little time to measure the %s", name)
            except (DeviceError, RequestError, OSError) as error:  # no trial depends on these
                log.warning("The %s cannot be measured: %s", name, error)

    def _probe_link(self, allowance: Deadline) -> None:
        self.report.link = self._rig.core.inspect(lambda workspace: machine.measure_link(workspace.device, allowance))

    def _probe_memory(self, allowance: Deadline) -> None:
        cores = len(read_topology(None).cores_within(frozenset(os.sched_getaffinity(0))))
        threads = sorted({cores, *(1 << power for power in range(cores.bit_length()))})
        found, affinity = self.report.memory.append, self._given.affinity
        machine.measure_memory(self._rig.core.device, threads, allowance, found, affinity=affinity)

    def _probe_disk(self, expert_bytes: int, allowance: Deadline) -> None:
        experts = self._rig.core.plan.experts
        folder = (experts.store.folder if experts and experts.store else None) or self._given.expert_folder
        self.report.disk = machine.measure_disk(folder, expert_bytes, allowance)

    # ---- The settings ----

    def _sweeps(self) -> list[Sweep]:
        """The share comes after the threads, whose speed it depends on."""
        core, given = self._rig.core, self._given
        is_gpu, offloads = core.device.is_gpu, core.plan.experts is not None
        sweeps = []
        if offloads or not is_gpu:
            own = self._rig.placement(given.threads)[0].threads
            most = len(os.sched_getaffinity(0)) - is_gpu  # the engine's thread spins beside a GPU
            counts = own * 2, own + 1 if is_gpu else own - 1, own * 3 // 4, own // 2
            values = self._values("threads", own, [count for count in counts if 0 < count <= most])
            sweeps.append(Sweep("threads", "decode" if is_gpu else "request", values))
        if offloads:
            values = self._values("host_expert_share", given.host_expert_share, _SHARES if is_gpu else ())
            sweeps.append(Sweep("host_expert_share", "decode", values))
        usual = [chunk for chunk in (self._chunk // 2, self._chunk // 4) if chunk >= _SMALLEST_CHUNK]
        first, *others = self._values("prefill_chunk", self._chunk, usual)
        longest = min(core.plan.limits.chunk, core.max_context)
        if unfit := [chunk for chunk in others if chunk and chunk > longest and "prefill_chunk" in self._wishes]:
            log.warning("No prompt fills a chunk of %d in this context, so it is not tried", unfit[0])
        sweeps.append(Sweep("prefill_chunk", "prefill", [first, *(n for n in others if n and n <= longest)]))

        for setting in self._wishes.keys() - {sweep.setting for sweep in sweeps}:
            if self._wishes[setting]:
                log.warning("--%s is not swept, since no experts are offloaded", setting.replace("_", "-"))
        return [sweep for sweep in sweeps if len(sweep.trials) > 1]

    def _values(self, setting: Setting, own: Value, usual: Sequence[Value]) -> list[Value]:
        return [own, *self._wishes.get(setting, usual if getattr(self._given, setting) is None else ())]

    def _sweep(self, sweep: Sweep, allowance: Deadline, deadline: Deadline) -> None:
        log.info("Trying %d values of --%s...", len(sweep.trials), sweep.setting.replace("_", "-"))
        rig, first = self._rig, sweep.trials[0].value
        longest = rig.core.max_context - 1
        measure: Callable[[], list[Run]]
        if sweep.work == "decode":
            seconds = min(max(allowance.left / sweep.most_visits / _VISIT_IN_RUNS, _SHORTEST_RUN), _LONGEST_RUN)
            measure = partial(self._decode, seconds, deadline)
            measure()  # or else the first value would pay for a cold cache and a card that was idle
        elif sweep.work == "request":
            prompt = min(_PROMPT, max(longest - _REPLY, 1))
            measure = partial(self._requests, prompt, min(_REPLY, longest + 1 - prompt), deadline)
        else:
            prompt = min(max(int(trial.value or 0) for trial in sweep.trials), longest)
            rig.adopt(self._best, deadline)
            measure = partial(self._prefill, prompt, self._foresee_prefill(prompt, deadline), deadline)

        def visit(value: Value) -> list[Run]:
            rig.adopt(self._best if value == first else _with(self._best, sweep.setting, value), deadline)
            return measure()

        sweep.run(visit, allowance)

    def _decode(self, seconds: float, deadline: Deadline) -> list[Run]:
        return [self._rig.decode(seconds, deadline)]

    def _requests(self, prompt: int, reply: int, deadline: Deadline) -> list[Run]:
        """Two, since each visit costs a load. A verdict still takes a second visit."""
        self._foresee_prefill(prompt, deadline)
        return [self._rig.request(prompt, reply, deadline) for _ in range(2)]

    def _prefill(self, prompt: int, seconds: float, deadline: Deadline) -> list[Run]:
        deadline.need(seconds)
        return [self._rig.request(prompt, 1, deadline)]

    def _foresee_prefill(self, prompt: int, deadline: Deadline) -> float:
        """About the most seconds that it takes. A step cannot be stopped, so shorter prompts go first."""
        seconds = 0.0
        for length in filter(None, (prompt // 16, prompt // 4)):
            seconds = 4 * length / self._rig.request(length, 1, deadline).tokens_per_second
            deadline.need(seconds)
        return seconds


def _with(options: EngineOptions, setting: Setting, value: Any) -> EngineOptions:
    return replace(options, **{setting: value})
