"""Measures how far a 16-bit recurrent state drifts from an FP32 one, over one-row decode steps with forced tokens."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from ninfer.backend import ops
from ninfer.backend.device import Device
from ninfer.backend.memory import BF16, Arena, Tensor
from ninfer.backend.operands import (
    DELTA_HEAD_SIZE,
    PAGE_TOKENS,
    ROW,
    SEQUENCE,
    TOKEN_SCORE,
    Batch,
    StateFormat,
    Strided,
)
from ninfer.backend.program import Program
from ninfer.cli.options import run_command
from ninfer.cli.values import count, positive
from ninfer.errors import ModelError, RequestError
from ninfer.models.architectures import builder_for
from ninfer.models.config import Config
from ninfer.models.decoder import Decoder
from ninfer.models.formats import UNQUANTIZED
from ninfer.models.layers import Attention, DeltaNet, Layer, State
from ninfer.weights.loader import STAGING_BYTES, Loader
from ninfer.weights.source import Source, open_source

TYPES = {StateFormat.FP32: np.dtype(np.float32), StateFormat.FP16: np.dtype(np.float16), StateFormat.BF16: BF16}
FIRST_REPORT = 1024


class Variant:
    """The model's weights with a state, a KV cache and buffers of their own."""

    def __init__(self, model: Decoder, format: StateFormat, window: int, arena: Arena, pages: int) -> None:
        def changed(layer: Layer) -> Layer:
            if isinstance(layer, DeltaNet):
                return replace(layer, heads=replace(layer.heads, state_format=format))
            return replace(layer, heads=replace(layer.heads, window=window)) if isinstance(layer, Attention) else layer

        def blocks(count: int, nbytes: int) -> Strided:
            return Strided(arena.reserve((count, nbytes), np.uint8)[0], nbytes)

        self.format = format
        self._model = replace(model, layers=[changed(layer) for layer in model.layers])
        self._buffers = model.reserve_activations(arena, 1, 1, 1)
        self._states = [
            State(blocks(pages, layer.paged_bytes), blocks(1, layer.fixed_bytes(1)), 1) for layer in self._model.layers
        ]

    def record(self, program: Program, batch: Batch) -> Tensor:
        return self._model.record(program, batch, self._buffers, self._states)

    def recurrent_state(self) -> NDArray[np.float64]:
        """A row for each head of each layer."""
        heads = [
            state.fixed.first.view((layer.heads.value_heads, DELTA_HEAD_SIZE**2), TYPES[self.format]).download()
            for layer, state in zip(self._model.layers, self._states, strict=True)
            if isinstance(layer, DeltaNet)
        ]
        return np.concatenate(heads).astype(np.float64)


def forced_tokens(source: Source, files: list[Path], length: int, token_count: int) -> NDArray[np.int64]:
    if not files:
        return np.random.default_rng(0).integers(token_count, size=length)
    if source.folder is None:
        raise RequestError(f"{source.name} has no tokenizer for --text", "text")
    try:
        text = "".join(file.read_text(encoding="utf-8-sig") for file in files)
    except (OSError, UnicodeError) as error:
        raise RequestError(f"cannot read --text: {error}", "text") from error
    tokens = tokenizers.Tokenizer.from_file(str(source.folder / "tokenizer.json")).encode(text).ids
    if len(tokens) < length:
        raise RequestError(f"--text has {len(tokens):,} tokens, and {length:,} are needed", "text")
    return np.array(tokens[:length])


def report(steps: int, exact: Variant, narrow: Variant, scores: NDArray[np.void]) -> None:
    wanted = exact.recurrent_state()
    errors = np.linalg.norm(narrow.recurrent_state() - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    columns = (
        f"{steps:,}",
        narrow.format.name.lower(),
        f"{np.median(errors):.2%}",
        f"{errors.max():.2%}",
        f"{scores['divergence'].mean():.1e}",
        f"{np.mean(scores['best'] == scores['reference_best']):.2%}",
        f"{np.expm1(np.mean(scores['reference_logprob'] - scores['logprob'])):+.3%}",
    )
    print("|", " | ".join(columns), "|", flush=True)


def measure(args: argparse.Namespace) -> None:
    source, pages = open_source(args.model), -(-args.steps // PAGE_TOKENS)
    config = Config.of_text_model(source.config)
    with Device("cpu" if args.device is None else args.device, processors=args.threads) as device:
        loader, arena = Loader(device, source.open_checkpoint()), Arena(device)
        model = builder_for(config)(config, loader, UNQUANTIZED)
        if not any(isinstance(layer, DeltaNet) for layer in model.layers):
            raise ModelError(f"{source.name} has no recurrent state")
        if model.ngrams:
            raise ModelError(f"{source.name} has an n-gram table, which this script does not load")
        tokens = forced_tokens(source, args.text, args.steps + 1, model.head.outputs)
        exact, *narrow = (Variant(model, format, args.window, arena, pages) for format in TYPES)
        batch = Batch(arena.reserve((1,), SEQUENCE), arena.reserve((1,), ROW), arena.reserve((1, pages), np.int32), 1)
        next_token, scores = arena.reserve((1,), np.int32), [arena.reserve((1,), TOKEN_SCORE) for _ in narrow]

        def record() -> Program:
            program = Program(device)
            reference = exact.record(program, batch)
            for variant, score in zip(narrow, scores, strict=True):
                ops.score(program, variant.record(program, batch), next_token, score, model.head.outputs, reference)
            return program

        scratch = arena.reserve((max(STAGING_BYTES, record().scratch_bytes),), np.uint8)
        arena.commit()
        loader.load(scratch)
        batch.page_tables.upload(np.arange(pages))
        step, results = record().finish(scratch, capture=True), np.empty((len(narrow), args.steps), TOKEN_SCORE)

        print("| Steps | State | Error, median head | Error, worst head | KL | Same top token | Perplexity |")
        print("|---" * 7 + "|")
        sequence, row, reported = np.zeros(1, SEQUENCE), np.zeros(1, ROW), 0
        sequence["rows"] = 1
        for position in range(args.steps):
            sequence["start"], row["position"], row["token"] = position, position, tokens[position]
            batch.sequences.upload(sequence)
            batch.rows.upload(row)
            next_token.upload([tokens[position + 1]])
            step.run()
            results[:, position] = np.concatenate([score.download() for score in scores])
            if (done := position + 1) in (args.steps, max(FIRST_REPORT, 2 * reported)):
                for variant, its_results in zip(narrow, results, strict=True):
                    report(done, exact, variant, its_results[reported:done])
                reported = done


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/state_drift.py", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--device", type=count, metavar="N", help="a GPU (default: the CPU)")
    add("--threads", type=positive, metavar="N", help="of the CPU")
    add("--steps", type=positive, default=32_768, metavar="N", help="default: %(default)s")
    add("--text", type=Path, nargs="+", default=[], metavar="FILE", help="what is decoded (default: random tokens)")
    add("--window", type=positive, default=0, metavar="N", help="limit attention, for a model trained on short texts")
    parser.set_defaults(log_level="info")
    return run_command(parser, measure)


if __name__ == "__main__":
    sys.exit(main())
