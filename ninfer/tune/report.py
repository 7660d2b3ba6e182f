"""What a tuning has found, as a table and for JSON. It does no I/O."""

from dataclasses import asdict, astuple, dataclass, field
from functools import reduce
from operator import add
from typing import Any, get_args

from ..engine.benchmark import Traffic
from ..engine.options import EngineOptions
from ..offload.stats import ExpertStats
from ..sizes import size_text
from .machine import DiskSpeed, LinkSpeed, MemorySpeed
from .sweep import Setting, Sweep, Trial, Value


@dataclass
class Report:
    model: str
    device: str
    options: EngineOptions  # as they were given
    lanes: int
    seconds: float = 0.0
    memory: list[MemorySpeed] = field(default_factory=list)
    link: LinkSpeed | None = None
    disk: DiskSpeed | None = None
    sweeps: list[Sweep] = field(default_factory=list)

    @property
    def settings(self) -> dict[Setting, Value]:
        """The winners, and those that were given, which the trials ran with."""
        given = {setting: getattr(self.options, setting) for setting in get_args(Setting)}
        won = {sweep.setting: winner.value for sweep in self.sweeps if (winner := sweep.winner)}
        return {setting: value for setting, value in (given | won).items() if value is not None}

    @property
    def has_compared(self) -> bool:
        return not self.sweeps or any(sweep.trials[1].runs for sweep in self.sweeps)

    def verdict(self, sweep: Sweep) -> str:
        own = self._first_text(sweep)
        if winner := sweep.winner:
            return f"{winner.value:g} is {sweep.gain(winner):.1%} faster than {own}"
        return f"nothing beats {own}" if sweep.is_complete else f"stopped before anything was shown to beat {own}"

    def for_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "device": self.device,
            "lanes": self.lanes,
            "seconds": self.seconds,
            "memory": [speed._asdict() for speed in self.memory],
            "link": asdict(self.link) if self.link else None,
            "disk": asdict(self.disk) if self.disk else None,
            "sweeps": [
                {
                    "setting": sweep.setting,
                    "work": sweep.work,
                    "complete": sweep.is_complete,
                    "winner": winner.value if (winner := sweep.winner) else None,
                    "trials": [_for_json(sweep, trial) for trial in sweep.trials if trial.runs],
                }
                for sweep in self.sweeps
            ],
            "settings": self.settings,
        }

    def table(self) -> str:
        lines = [f"{self.model} on {self.device}, in {self.seconds:.1f} s", *self._machine_lines()]
        for sweep in self.sweeps:
            lines += ["", *self._sweep_lines(sweep)]
        return "\n".join(lines)

    def _machine_lines(self) -> list[str]:
        lines = []
        if self.memory:
            speeds = ", ".join(f"{read / 1e9:.1f} with {threads}" for threads, read in self.memory)
            lines.append(f"Memory: GB/s read, by threads: {speeds}.")
        if link := self.link:
            memory = "pinned" if link.pinned else "unpinned"
            lines.append(
                f"Link: {link.to_device / 1e9:.1f} GB/s to the device, {link.to_host / 1e9:.1f} back, {memory}."
            )
        if disk := self.disk:
            lines.append(
                f"Disk: {disk.read / 1e9:.2f} GB/s read, {disk.write / 1e9:.2f} written, "
                f"{1000 * disk.expert_seconds:.2f} ms for one expert of {size_text(disk.expert_bytes)}, "
                f"in {disk.folder} ({disk.file_system or 'unknown'})."
            )
        return lines

    def _sweep_lines(self, sweep: Sweep) -> list[str]:
        work = f"decode, {self.lanes} lane{'s' * (self.lanes > 1)}" if sweep.work == "decode" else sweep.work
        lines = [f"--{sweep.setting.replace('_', '-')} ({work}): {self.verdict(sweep)}."]
        if not (trials := [trial for trial in sweep.trials if trial.runs]):
            return lines
        heading = "  hit rate  computed   fetched  streamed  promoted      disk  (MB a token)"
        lines.append("       value  runs       tok/s     gain    noise" + heading * bool(_traffic(trials[0])))
        for trial in trials:
            name = self._first_text(sweep) if trial is trials[0] else f"{trial.value:g}"
            gain, noise = _comparison(sweep, trial)
            line = f"{name:>12}{len(trial.runs):6}{trial.rate:12,.1f}{_cell(gain, '+.1%'):>9}{_cell(noise, '.1%'):>9}"
            if traffic := _traffic(trial):
                hit_rate, *sizes = astuple(traffic)
                line += f"{_cell(hit_rate, '.1%'):>10}" + "".join(f"{size / 1e6:10,.2f}" for size in sizes)
            lines.append(line)
        return lines

    def _first_text(self, sweep: Sweep) -> str:
        value = sweep.trials[0].value
        if value is None:
            return "auto"
        return f"auto ({value:g})" if getattr(self.options, sweep.setting) is None else f"{value:g}"


def _cell(value: float | None, format: str) -> str:
    return "-" if value is None else f"{value:{format}}"


def _comparison(sweep: Sweep, trial: Trial) -> tuple[float | None, float | None]:
    return (None, None) if trial is sweep.trials[0] else (sweep.gain(trial), sweep.noise(trial))


def _traffic(trial: Trial) -> Traffic | None:
    """For each token."""
    if not (stats := [run.experts for run in trial.runs if run.experts]):
        return None
    return Traffic.between(ExpertStats(), reduce(add, stats), max(sum(run.tokens for run in trial.runs), 1))


def _for_json(sweep: Sweep, trial: Trial) -> dict[str, Any]:
    (gain, noise), traffic = _comparison(sweep, trial), _traffic(trial)
    return {
        "value": trial.value,
        "tokens_per_second": trial.rate,
        "runs": trial.rates,
        "gain": gain,
        "noise": noise,
        "offload": asdict(traffic) if traffic else None,
    }
