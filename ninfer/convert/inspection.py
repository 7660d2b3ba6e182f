"""Describes a model: its parts, their formats and sizes, and the memory that it needs."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from ..backend.device import Device
from ..engine.options import EngineOptions
from ..engine.plan import report_line
from ..errors import ModelError
from ..models.config import Config
from ..sizes import size_text
from ..weights.checkpoint import Checkpoint
from ..weights.files import map_tensors, shard_names
from ..weights.source import Source
from . import listing
from .listing import Entry
from .needs import CHUNK, Hollow, Needs, as_estimated, as_laid_out, tower_bytes
from .survey import is_drafter, survey

_CONTEXTS = (4096, 32768, 131072)
_NOT_LOADED = ("vision", "MTP", "DFlash drafter", "DFlash2 drafter", "proposal head", "n-gram table")


@dataclass(frozen=True)
class Inspection:
    name: str
    architecture: str
    problem: str | None  # why NInfer cannot run it
    parts: dict[str, dict[str, int]]  # bytes by part and format
    max_context: int | None
    needs: Needs | None

    @property
    def nbytes(self) -> int:
        return sum(sum(formats.values()) for formats in self.parts.values())

    def kv_by_context(self, needs: Needs) -> dict[int, dict[str, int]]:
        longest = self.max_context or _CONTEXTS[-1]
        contexts = [*(context for context in _CONTEXTS if context < longest), longest]
        return {context: {kind: context * size for kind, size in needs.kv_per_token.items()} for context in contexts}

    def json(self) -> str:
        memory = self.needs and asdict(self.needs) | {"kv_by_context": self.kv_by_context(self.needs)}
        described = {key: getattr(self, key) for key in ("name", "architecture", "problem", "max_context", "parts")}
        return json.dumps(described | {"bytes": self.nbytes, "memory": memory}, indent=2)

    def text(self) -> str:
        lines = [f"{self.name} ({self.architecture})"]
        lines += [f"NInfer cannot run it: {self.problem}"] * bool(self.problem)
        if self.parts:
            lines += ["", "Parts", *(_part_line(*item) for item in self.parts.items())]
            lines.append(f"  {'total':<15} {size_text(self.nbytes):>10}")
        return "\n".join(lines + (self._memory_lines(self.needs) if self.needs else []))

    def _memory_lines(self, needs: Needs) -> list[str]:
        drafter = f"with the {needs.drafter} drafter" if needs.drafter else ""
        rows = [
            ("weights", needs.weights, "the decoder's, as stored" if self.problem else drafter),
            ("state", needs.state, "for each lane"),
            ("buffers", needs.buffers, f"prefill in chunks of {CHUNK:,}"),
            ("tower", needs.tower, "with --vision, which the sums below leave out"),
        ]
        lines = ["", "GPU memory, estimated from the config" if self.problem else "GPU memory"]
        lines += [report_line(name, size, note).rstrip() for name, size, note in rows if size is not None]
        if table := self.parts.get("n-gram table"):
            lines.append(f"  The n-gram table, {size_text(sum(table.values()))}, stays in host memory or on disk.")
        if lean := needs.offloaded:
            lines += [
                "",
                "With the experts offloaded",
                report_line("weights", lean.weights, "in place of those above"),
                report_line("windows", lean.windows, "for prefill. Any spare GPU memory caches experts"),
                report_line("host", lean.host, "of host memory, of which the disk can replace most"),
            ]
        tables, working = {"KV cache, by context and --kv-dtype": 0}, needs.state + (needs.buffers or 0)
        if needs.weights is not None:
            tables["Together, for one lane"] = needs.weights + working
        if lean:
            tables["The same, with the experts offloaded and none cached"] = lean.weights + lean.windows + working
        for title, fixed in tables.items():
            lines += ["", title, f"  {'tokens':>9}" + "".join(f"{kind:>12}" for kind in needs.kv_per_token)]
            for context, sizes in self.kv_by_context(needs).items():
                lines.append(f"  {context:>9,}" + "".join(f"{size_text(fixed + size):>12}" for size in sizes.values()))
        return [*lines, "", "Leave about 2 GiB more for CUDA, the kernels' scratch memory and --memory-headroom."]


def _part_line(part: str, formats: dict[str, int]) -> str:
    shares = ", ".join(f"{size_text(size)} {format}" for format, size in formats.items())
    return f"  {part:<15} {size_text(sum(formats.values())):>10}  {shares if len(formats) > 1 else next(iter(formats))}"


def inspect(source: Source, model: str, options: EngineOptions) -> Inspection:
    """`model` is what `source` was opened by."""
    config = Config.of_text_model(source.config)
    entries: list[Entry] = []
    problem = needs = None
    with Device("cpu", processors=1) as device:
        try:
            entries, checkpoint = _contents(source, model, device)
            if is_drafter(source):
                raise ModelError("it is a drafter; give it with --draft-model")
            checkpoint = checkpoint or source.open_checkpoint()
            needs = as_laid_out(config, checkpoint, options, device)
            needs = replace(needs, tower=tower_bytes(source, checkpoint, device))
        except ModelError as error:
            problem = str(error)
    if problem and not is_drafter(source):
        with suppress(ModelError):  # a config of another kind altogether
            needs = as_estimated(
                config, sum(entry.nbytes for entry in entries if entry.part not in _NOT_LOADED) or None
            )
    longest = config.get("max_position_embeddings")
    longest = longest if type(longest) is int and 0 < longest < 1 << 31 else None
    return Inspection(source.name, str(config.get("model_type")), problem, _parts(entries), longest, needs)


def _contents(source: Source, model: str, device: Device) -> tuple[list[Entry], Checkpoint | None]:
    """With a stand-in for the checkpoint, if to open the real one would download it."""
    if source.artifact:
        return list(listing.of_artifact(source.artifact.directory)), None
    if (folder := source.folder) is None:
        return list(listing.of_survey(survey(source, device))), None
    on_hub = folder.parent.parent.name == f"models--{model.replace('/', '--')}"
    if on_hub and not all((folder / shard).exists() for shard in shard_names(folder)):
        entries = list(listing.of_tensors(listing.hub_tensors(model, folder.name), source.config))
        return entries, Hollow(entries)
    return list(listing.of_tensors(map_tensors(folder), source.config)), None


def _parts(entries: Sequence[Entry]) -> dict[str, dict[str, int]]:
    """The largest first."""
    parts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for entry in entries:
        parts[entry.part][entry.format] += entry.nbytes
    ordered = sorted(parts.items(), key=lambda item: -item[1].total())
    return {part: dict(formats.most_common()) for part, formats in ordered}
