"""Fails if a kernel needs more shared memory than a card has, or if a hot one spills registers. It needs no GPU.

`make -C native check` runs it, with libpretend.so and the reports of ptxas as its arguments.

ptxas reports spills and static shared memory. Dynamic shared memory is the planners' choice, so they are run, over the
real models' shapes, against a CUDA runtime that pretends to be each card and records what is launched.
"""

import ctypes
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from unittest import mock

from ninfer.backend import device as devices
from ninfer.backend.narrowing import Narrowing
from ninfer.engine.options import CHOICES, Activations, EngineOptions
from ninfer.engine.shapes import decode_shapes, typical_prefill_shapes
from ninfer.engine.startup import plan_model
from ninfer.weights import random_model
from ninfer.weights.source import open_source

KIB = 1024


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    shared_bytes: int  # for one block


CARDS = {
    "80": Card(108, 163 * KIB),  # A100
    "86": Card(82, 99 * KIB),  # RTX 3090
    "89": Card(128, 99 * KIB),  # RTX 4090
    "90a": Card(132, 227 * KIB),  # H100
    "120a": Card(170, 99 * KIB),  # RTX 5090
}
# These run at the start or in a tool, and may spill. Every other kernel is hot.
COLD = frozenset({"fill_with_noise", "pack_rows", "quantize_rows", "read_once", "report_features", "score_rows"})
MANY_LANES = EngineOptions(device=0, max_context=32768, max_concurrency=64, spec="none", prefix_reuse=False)
FEW_LANES = replace(MANY_LANES, max_concurrency=4, spec="ngram")
NARROWINGS: dict[Activations, Narrowing] = {"a8-int8": Narrowing.INT8, "a8": Narrowing.FP8, "a4": Narrowing.NVFP4}

# By architecture and symbol, the most dynamic shared memory of each kernel that a step launches.
Launches = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class Compiled:
    """What ptxas says of a kernel on one architecture."""

    symbol: str
    name: str  # with its template arguments
    architecture: str
    spilled_bytes: int
    shared_bytes: int
    is_serialized: bool = False  # each of its warpgroup MMAs waits for the one before

    @property
    def family(self) -> str:
        return self.name.partition("<")[0]


def read_report(report: str) -> list[Compiled]:
    """Spills count from a kernel's heading to the next, which takes in the functions that it calls."""
    _, *parts = re.split(r"Compiling entry function '(\w+)' for 'sm_(\w+)'", report)
    symbols, kernels = parts[::3], []
    for symbol, name, architecture, text in zip(symbols, _names(symbols), parts[1::3], parts[2::3], strict=True):
        if not (spills := re.findall(r"(\d+) bytes spill stores", text)):
            raise ValueError(f"ptxas did not say whether {name} spills")
        shared = re.search(r"(\d+) bytes smem", text)
        sizes = sum(map(int, spills)), int(shared[1]) if shared else 0
        serialized = architecture == "90a" and re.search(rf"instructions are serialized .*'{symbol}'", report)
        kernels.append(Compiled(symbol, name, architecture, *sizes, bool(serialized)))
    return kernels


def _names(symbols: list[str]) -> list[str]:
    demangled = subprocess.run(["c++filt", "-p"], input="\n".join(symbols), capture_output=True, text=True, check=True)
    return re.sub(r"(\w+|\(anonymous namespace\))::|\(\w+\)", "", demangled.stdout).splitlines()


def faults(kernels: Iterable[Compiled], launches: Launches) -> Iterator[str]:
    for kernel in kernels:
        where, limit = f"{kernel.name} on sm_{kernel.architecture}", CARDS[kernel.architecture].shared_bytes
        if (shared := kernel.shared_bytes + launches[kernel.architecture].get(kernel.symbol, 0)) > limit:
            yield f"{where} needs {shared} bytes of shared memory, and a block may have {limit}"
        if kernel.spilled_bytes and kernel.family not in COLD:
            yield f"{where} spills {kernel.spilled_bytes} bytes"
        if kernel.is_serialized:
            yield f"{where} has its warpgroup MMAs serialized"


def blind_spots(kernels: Sequence[Compiled], launches: Launches) -> Iterator[str]:
    """Ways in which a fault could be missed."""
    for architecture, symbols in launches.items():
        for symbol in sorted(symbols.keys() - {each.symbol for each in kernels if each.architecture == architecture}):
            yield f"ptxas has no report of {symbol} on sm_{architecture}"
    launched = {kernel.family for kernel in kernels if kernel.symbol in launches[kernel.architecture]}
    for family in sorted(launched & COLD):
        yield f"{family} counts as cold, but a step launches it"
    if launches.keys() >= CARDS.keys() - {"80"}:  # or else it may be for a card that is left out
        for family in sorted({kernel.family for kernel in kernels} - launched - COLD):
            yield f"no scenario launches {family}, so its needs are unknown"


def scenarios(device: devices.Device) -> Iterator[tuple[str, EngineOptions]]:
    for shape in ("qwen3.8-27b", "qwen3.6-35b-a3b", "qwen3.8-flash-next"):
        yield from ((f"{shape}:{format}", MANY_LANES) for format in random_model.FORMATS)
        yield f"{shape}:nvfp4", replace(FEW_LANES, spec="mtp", draft_tokens=7, copy_drafts=True, vision=True)
    for shape in ("qwen3.5-0.8b", "qwen3.5-2b", "qwen3.5-4b", "qwen3.5-9b"):
        yield shape, replace(FEW_LANES, vision=True)
    for shape in ("qwen3.6-35b-a3b", "qwen3.8-flash-next"):
        yield f"{shape}:nvfp4", replace(FEW_LANES, expert_cache=1 << 30)
    for spec in ("dflash", "dflash2"):
        yield "qwen3.8-27b:nvfp4", replace(FEW_LANES, spec=spec)
    for option in ("kv_dtype", "linear_state_dtype"):
        yield from (("qwen3.8-27b:nvfp4", replace(FEW_LANES, **{option: value})) for value in CHOICES[option])
    for wish, narrowing in NARROWINGS.items():
        formats = ["nvfp4"] if narrowing is Narrowing.NVFP4 else random_model.FORMATS
        for format in () if narrowing.obstacle(device) else formats:
            yield f"qwen3.8-27b:{format}", replace(FEW_LANES, activations=wish)


def launch_steps(device: devices.Device, model: str, options: EngineOptions) -> None:
    _, workspace, _ = plan_model(device, open_source(f"random:{model}"), options, None)
    limits = workspace.limits
    programs = map(workspace.record, (*decode_shapes(limits), *typical_prefill_shapes(limits)))
    for program in (*programs, workspace.record_settling()):
        program.finish(workspace.scratch, capture=True)  # which launches it, and waits for nobody
    if workspace.encoder:
        with mock.patch("ninfer.backend.memory.Tensor.upload"):  # nothing has been allocated
            workspace.encoder.warm_up()


def take_launches(runtime: ctypes.CDLL) -> dict[str, int]:
    runtime.ninfer_pretend_take_launches.restype = ctypes.c_char_p
    lines = runtime.ninfer_pretend_take_launches().decode().splitlines()
    return {symbol: int(shared) for symbol, shared in map(str.split, lines)}


def survey(library: Path, architectures: Iterable[str]) -> Launches:
    """The process can use no other library afterwards."""
    os.environ["NINFER_LIBRARY"] = str(library)
    runtime = ctypes.CDLL(str(library))
    # Eight layers have every kind of layer and every mixture of formats. The rest would only repeat them.
    shallow = {name: shape._replace(layers=8) for name, shape in random_model.SHAPES.items()}
    launches = {}
    with (
        mock.patch.dict(random_model.SHAPES, shallow),
        mock.patch.object(devices, "find_cublaslt", return_value="pretend"),
        mock.patch("ninfer.engine.activations.find_fault", return_value=None),  # which needs kernels that run
    ):
        for architecture in architectures:
            card = CARDS[architecture]
            runtime.ninfer_pretend_card(int(architecture.rstrip("a")), card.multiprocessors, card.shared_bytes)
            with devices.Device(0) as device:
                take_launches(runtime)  # those of opening it
                for model, options in scenarios(device):
                    launch_steps(device, model, options)
                for head_size, model in product((64, 128), ("qwen3.5-0.8b", "qwen3.8-flash-next")):  # as Llama's are
                    with mock.patch.object(random_model, "_HEAD_SIZE", head_size):
                        launch_steps(device, model, FEW_LANES)
            launches[architecture] = take_launches(runtime)
    return launches


def main() -> None:
    library, *reports = map(Path, sys.argv[1:])
    kernels = read_report("".join(report.read_text() for report in reports))
    architectures = sorted({kernel.architecture for kernel in kernels})
    if not architectures or not CARDS.keys() >= {*architectures}:
        sys.exit(f"CUDA_ARCH must name some of {', '.join(CARDS)}")
    launches = survey(library.resolve(), architectures)
    for architecture, launched in launches.items():
        own = [kernel for kernel in kernels if kernel.architecture == architecture]
        most = max(kernel.shared_bytes + launched.get(kernel.symbol, 0) for kernel in own)
        print(f"sm_{architecture}: {len(own)} kernels, {len(launched)} launched, at most {most} bytes of shared memory")
    sys.exit("\n".join([*sorted(faults(kernels, launches)), *blind_spots(kernels, launches)]) or None)


if __name__ == "__main__":
    main()
