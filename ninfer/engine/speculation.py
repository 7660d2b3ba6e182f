"""From the options to a way of speculating: which drafter, and which kinds of round."""

import os
from dataclasses import dataclass

from ..backend.operands import MAX_WIDTH, Format
from ..errors import ModelError, RequestError
from ..models import dflash, mtp
from ..models.config import Config
from ..models.decoder import Decoder
from ..models.drafter import Drafter
from ..models.proposal import ProposalHead
from ..models.speculation import NO_SPECULATION, Speculation
from ..weights.loader import Loader
from ..weights.source import Source, open_source, random_drafter
from .options import EngineOptions
from .scheduler import PLAIN, RoundKind

# Each kind of round costs a graph for each number of lanes, and the gain changes little between neighbours.
_DRAFTER_COUNTS = (1, 2, 3, 5, 7, 11)
_COPY_COUNTS = (1, 3, 7)
_MOST_COPIES = MAX_WIDTH - 1
_USUAL_COPIES = 7


@dataclass(frozen=True)
class Strategy:
    speculation: Speculation
    kinds: tuple[RoundKind, ...]

    def describe(self) -> str:
        drafter, adaptive = self.speculation.drafter, len(self.kinds) > 1
        up_to = "up to " * adaptive
        parts = [f"{up_to}{max(kind.drafts for kind in self.kinds)} from {drafter.kind}"] if drafter else []
        parts += [f"{up_to}{self.speculation.width - 1} copied"] * self.speculation.copies
        return f"{' or '.join(parts)} a round, {'adaptive' if adaptive else 'fixed'}" if parts else "none"


NO_DRAFTS = Strategy(NO_SPECULATION, (PLAIN,))


def open_drafter(target: Source, options: EngineOptions) -> Source | None:
    """The DFlash or DFlash2 drafter that the options ask for, if any."""
    if options.draft_model is None:
        return _own_drafter(target, options.spec) if options.spec in ("dflash", "dflash2") else None
    source = open_source(os.fspath(options.draft_model))
    if embedded := source.drafters():
        source = embedded.get(options.spec) or next(iter(embedded.values()))
    kind = dflash.kind_of(source)
    if options.spec not in ("auto", kind):
        raise ModelError(f"{source.name} is a {kind} drafter, not {options.spec}; use --spec {kind}")
    return source


def _own_drafter(target: Source, kind: str) -> Source:
    if target.path is None:
        return random_drafter(target, kind)
    embedded = target.drafters()
    if kind not in embedded:
        other = "".join(f", or use the artifact's own with --spec {own}" for own in embedded)
        raise RequestError(f"--spec {kind} needs a drafter: give it with --draft-model{other}", "draft_model")
    return embedded[kind]


def with_drafter(
    source: Source | None, config: Config, loader: Loader, target: Decoder, options: EngineOptions, token_count: int
) -> Strategy | None:
    """None if there is no drafter to use. Its weights get their places in the target's loader."""
    quantize = None if options.draft_quantize == "none" else Format[options.draft_quantize.upper()]
    drafter: Drafter
    if source:
        drafter = dflash.build(source, loader, target, quantize)
    elif options.spec == "mtp" or (options.spec == "auto" and mtp.has_mtp(config, loader)):
        drafter = mtp.build(config, loader, target, quantize)
    else:
        return None

    adaptive = options.spec_length_policy == "adaptive"
    # MTP drafts one token after another and may go on while that pays. The others were trained for one block size.
    most = options.draft_tokens or (drafter.most_drafts if adaptive and not source else drafter.usual_drafts)
    if most > drafter.most_drafts:
        message = f"--draft-tokens must be from 1 to {drafter.most_drafts} for {drafter.kind}, not {most}"
        raise RequestError(message, "draft_tokens")
    kinds = [RoundKind(most + 1, most)]
    if adaptive:
        kinds += [PLAIN, *(RoundKind(count + 1, count) for count in _DRAFTER_COUNTS if count < most)]
        kinds += _copy_kinds(_MOST_COPIES) if options.copies else []

    # A block drafter reads the head once a round, and loses the rest of its block with each token that a list lacks.
    head: ProposalHead | None
    if options.proposal_head == "full" or (options.proposal_head == "auto" and source):
        head = ProposalHead.full(target)
    else:
        head = ProposalHead.embedded(target, loader, token_count)
        head = head or ProposalHead.shortlist(target, loader, token_count, quantize)
    return Strategy(Speculation(drafter, head, max(kinds).width, options.copies), tuple(sorted(kinds)))


def with_copies_alone(options: EngineOptions) -> Strategy:
    if options.spec_length_policy == "adaptive":
        kinds = [PLAIN, *_copy_kinds(options.draft_tokens or _MOST_COPIES)]
    else:
        kinds = [RoundKind((options.draft_tokens or _USUAL_COPIES) + 1, 0)]
    return Strategy(Speculation(None, None, max(kinds).width, True), tuple(kinds))


def _copy_kinds(most: int) -> list[RoundKind]:
    return [RoundKind(count + 1, 0) for count in (*(count for count in _COPY_COUNTS if count < most), most)]
