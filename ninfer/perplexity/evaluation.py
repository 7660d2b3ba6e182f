"""Loads each configuration in turn, and takes it through every window."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import NoReturn

from tqdm import tqdm

from ..chat.checkpoint import read_text_files
from ..chat.tokenizer import Tokenizer
from ..engine.options import EngineOptions
from ..engine.startup import load_model, open_device
from ..engine.workspace import Workspace
from ..errors import ModelError
from ..models.config import Config
from ..weights.source import Source
from .corpus import Corpus
from .reader import Reader
from .reference import KeptReference, keeping
from .report import Report, Setup
from .scorer import Scorer, scorer_bytes
from .streams import Stream
from .tally import Tally


@dataclass(frozen=True)
class Configuration:
    source: Source
    options: EngineOptions

    @property
    def outputs(self) -> int:
        return Config.of_text_model(self.source.config).size("vocab_size")


def evaluate(
    subject: Configuration, corpus: Corpus, context: int, stride: int, reference: Configuration | None = None
) -> Report:
    """Both configurations must name the same device."""
    tokenizer = read_text_files(subject.source.path).tokenizer
    streams = [Stream.of(text, tokenizer, context, stride) for text in corpus.texts]
    _check_tokens(subject, streams)
    with ExitStack() as files:
        kept, reference_setup = None, None
        if reference:
            _check_tokens(reference, streams)
            if reference.source.path != subject.source.path:
                _check_vocabulary(reference.source, tokenizer)
            with _loaded(reference, streams) as (workspace, reference_setup):
                kept = files.enter_context(keeping(workspace.model))
                _keep_rows(workspace, streams, kept)
            if subject.options.device == "auto":  # it must not choose anew: the kept head has this device's layout
                options = replace(subject.options, device=0 if workspace.device.is_gpu else "cpu")
                subject = Configuration(subject.source, options)
        with _loaded(subject, streams, spare_bytes=scorer_bytes(subject.outputs, kept)) as (workspace, setup):
            tallies = _score(workspace, streams, kept)
    return Report(setup, reference_setup, corpus.id, corpus.mode, context, stride, streams, tallies)


def _check_tokens(configuration: Configuration, streams: Sequence[Stream]) -> None:
    if (highest := max(int(stream.tokens.max()) for stream in streams)) >= configuration.outputs:
        name, outputs = configuration.source.name, configuration.outputs
        raise ModelError(f"the text has the token {highest:,}, but {name} has a vocabulary of only {outputs:,}")


def _check_vocabulary(reference: Source, ours: Tokenizer) -> None:
    """Later models of a family add tokens at the end, which does no harm."""
    theirs = read_text_files(reference.path).tokenizer
    for token in range(min(ours.size, theirs.size)):
        if ours.spelling_of(token) != theirs.spelling_of(token):
            raise ModelError(f"the reference {reference.name} has another vocabulary: they differ at token {token:,}")


@contextmanager
def _loaded(
    configuration: Configuration, streams: Sequence[Stream], spare_bytes: int = 0
) -> Iterator[tuple[Workspace, Setup]]:
    """With one lane that just holds the longest window, and with `spare_bytes` left out of the plan."""
    source, wishes = configuration.source, configuration.options
    options = replace(
        wishes,
        max_context=max(stream.windows[0].end for stream in streams),
        kv_capacity=None,
        context_capacity=None,
        max_concurrency=1,
        memory_headroom=wishes.memory_headroom + spare_bytes,
        vram_budget=None if wishes.vram_budget is None else wishes.vram_budget - spare_bytes,
        spec="none",
        draft_tokens=None,
        draft_model=None,
        copy_drafts=None,
        prefix_reuse=False,
        disk_cache=None,
        disk_cache_capacity=None,
    )
    with open_device(options) as device:
        plan, workspace = load_model(device, source, options)
        with closing(workspace):
            yield workspace, Setup.of(source, options, plan, device)


def _keep_rows(workspace: Workspace, streams: Sequence[Stream], kept: KeptReference) -> None:
    reader = Reader(workspace)
    with _progress("Reference", streams) as bar:
        for stream in streams:
            for window in stream.windows:
                for hidden, tokens in reader.read(stream.tokens, window):
                    kept.append(hidden)
                    bar.update(len(tokens))


def _score(workspace: Workspace, streams: Sequence[Stream], kept: KeptReference | None) -> list[list[Tally]]:
    """By stream and window."""
    reader, scorer = Reader(workspace), Scorer(workspace.device, workspace.model, kept)
    tallies, so_far = [[Tally() for _ in stream.windows] for stream in streams], Tally()
    with _progress("Scoring", streams) as bar:
        for stream, by_window in zip(streams, tallies, strict=True):
            for index, window in enumerate(stream.windows):
                for hidden, tokens in reader.read(stream.tokens, window):
                    tally = Tally.of(scorer.score(hidden, tokens))
                    by_window[index] += tally
                    so_far += tally
                    bar.set_postfix_str(f"perplexity {so_far.perplexity:.4f}", refresh=False)
                    bar.update(tally.tokens)
    return tallies


def _progress(label: str, streams: Sequence[Stream]) -> "tqdm[NoReturn]":
    total = sum(len(stream.tokens) - 1 for stream in streams)
    return tqdm(desc=label, total=total, unit=" tokens", leave=False, disable=None)
