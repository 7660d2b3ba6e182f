"""Gives lanes their pages, starts them from checkpoints, and judges what checkpoints are worth. There is no I/O here.

Time is counted in prompt tokens that had to be computed. A checkpoint's value is the time of its last use plus its
length, so it outlives short ones until as much has been computed as its own loss would cost. The one that a request
starts from counts its length twice: that request may be a side branch, whose own checkpoints are longer but of no use.
"""

import enum
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..backend.operands import PAGE_TOKENS
from .copies import Copier, End
from .path import Path
from .pool import BlockPool, LanePages, PageTable, pages_for
from .tiers import Tiers
from .tree import Checkpoint, Place, Tier

NEAR = 8  # tokens. Two places that are closer are served by one checkpoint, at the earlier


class Role(enum.Flag):
    """Why a checkpoint is made. With no reason but SPARE or INTERVAL, it is among the first to go."""

    SPARE = enum.auto()  # cost no step, and is not worth writing down
    INTERVAL = enum.auto()
    EXPECTED = enum.auto()  # a later request is likely to go on from it
    JUNCTION = enum.auto()  # so are those of other conversations
    ENDS_PROMPT = enum.auto()
    INTERRUPTED = enum.auto()  # its request was cancelled or paused in mid-prompt, and is about to come back


class Match(NamedTuple):
    position: int = 0  # from which a lane can start
    checkpoint: Checkpoint | None = None  # none is needed for whole pages of a model with no fixed state
    known: int = 0  # how far the path follows one that was seen before


@dataclass(frozen=True)
class Sizes:
    """In blocks, which are the size of a page."""

    state: int  # of one checkpoint
    host: int = 0
    has_disk: bool = False


class PrefixCache:
    def __init__(self, pages: LanePages, sizes: Sizes, copier: Copier, on_disk: Iterable[Path] = ()) -> None:
        self.pages = pages
        self.has_state = sizes.state > 0  # if not, a lane can start anywhere in what is cached
        pools = {Tier.DEVICE: pages.pool} | ({Tier.HOST: BlockPool(sizes.host)} if sizes.host else {})
        self._staleness = pages.pool.size * PAGE_TOKENS  # what is unlikely to be used counts as this much older
        self.tiers = Tiers(pools, copier, has_disk=sizes.has_disk, discount=self._staleness)
        self._tree = self.tiers.tree
        self.state_blocks = sizes.state
        self._copier = copier
        self._time = 0
        self._loading: set[Tier] = set()
        for path in sorted(on_disk, key=lambda path: path.text):
            self.tiers.place(self._tree.ensure(path), Tier.DISK, Place.on_disk(pages_for(len(path)), sizes.state))

    def match(self, path: Path) -> Match:
        """The last token is left out, since reading it is what gives the next."""
        path = path.prefix(len(path) - 1)
        while True:
            nearest, known = self._tree.nearest(path)
            checkpoint = self._tree.deepest(path) if self.has_state else nearest
            if not checkpoint or list(checkpoint.places) != [Tier.DISK] or self._copier.is_on_disk(checkpoint.path):
                break
            self.tiers.drop(checkpoint, Tier.DISK)
        if self.has_state:
            return Match(checkpoint.position if checkpoint else 0, checkpoint, known)
        _, missing = self.pages.pool.find(path.keys, len(path.keys) + 1)
        in_pages = missing[0] * PAGE_TOKENS
        return Match(known, checkpoint, known) if known > max(in_pages, NEAR) else Match(in_pages, None, in_pages)

    def claim(
        self, path: Path, match: Match, slot: int, count: int, reserved: int, loaded: Callable[[bool], None]
    ) -> PageTable | None:
        """`count` pages that begin with the match, if `reserved` more are left for other lanes.

        If the table `is_loading`, the slot and the pages are the cache's until it tells `loaded` whether all went well.
        """
        checkpoint, pool, keys = match.checkpoint, self.pages.pool, path.keys[: match.position // PAGE_TOKENS]
        tier = next(tier for tier in Tier if not checkpoint or tier in checkpoint.places)
        if tier in self._loading:  # and perhaps these very pages
            return None
        source = checkpoint.places[tier] if checkpoint else Place([], [])
        pages, missing = pool.find(keys, count)
        present = [page for page in pages if page >= 0]
        self.pages.use(present)
        # Its own checkpoint may be evicted for it: nothing overwrites those blocks before they are copied below.
        if len(missing) + reserved > self.pages.spare or not self.tiers.make_room(len(missing), last=checkpoint):
            self.pages.leave(present)
            return None
        for index, page in zip(missing, self.pages.take(len(missing)), strict=True):
            pages[index] = page

        self._time += len(path) - match.position
        table = PageTable(pages, shared=min(missing[0], len(keys)), is_loading=tier is not Tier.DEVICE)
        copied = [index for index in missing if index < pages_for(match.position)]
        origin = End(tier, [source.pages[index] for index in copied], source.state)
        target = End(Tier.DEVICE, [pages[index] for index in copied], slot)
        if checkpoint and table.is_loading:
            self._load(checkpoint, origin, target, table, keys, match.position, loaded)
        elif match.position:
            self._copier.copy(origin, target)
            self._count_hit(Tier.DEVICE, match.position)
        else:
            self.tiers.stats.misses += 1
        return table

    def review(self, match: Match, kept: Collection[int], *, rewrites: int) -> None:
        """A request starts from the match, and wants the positions in `kept` to stay.

        The rest of its past has been outgrown. So has whatever followed the prompt that it goes on from, as far as
        the client `rewrites` that.
        """
        start = match.checkpoint
        if not start or not start.places or start.position != match.position:
            return
        outgrown = [later for later in start.descendants() if later.position <= rewrites] if start.ends_prompt else []
        for checkpoint in start.lineage():
            if checkpoint is start or any(0 <= position - checkpoint.position < NEAR for position in kept):
                checkpoint.value = self._time + checkpoint.position * (2 if checkpoint is start else 1)
                if Tier.DISK in checkpoint.places:
                    self._copier.note_use(checkpoint.path)
            else:
                outgrown.append(checkpoint)
        for checkpoint in outgrown:
            if not checkpoint.is_junction and checkpoint.value > self._time - self._staleness:
                checkpoint.value = min(checkpoint.value, self._time) - self._staleness
                self.tiers.withdraw(checkpoint)

    def save(self, path: Path, slot: int, table: PageTable, role: Role, *, settle: bool = False) -> None:
        """The slot's state will be at the end of `path` once the device has done what it was told. Best effort."""
        pool = self.pages.pool
        self.pages.share(table, path.keys)
        is_wanted = role & (Role.EXPECTED | Role.JUNCTION)
        value = self._time + len(path) if is_wanted else self._time - self._staleness
        checkpoint = self._tree.ensure(path)
        checkpoint.value = max(value, checkpoint.value) if checkpoint.places else value
        checkpoint.is_junction |= Role.JUNCTION in role
        checkpoint.ends_prompt |= Role.ENDS_PROMPT in role
        if Tier.DEVICE not in checkpoint.places:
            full, partial = table.pages[: len(path.keys)], table.pages[len(path.keys) : pages_for(len(path))]
            saves = checkpoint.advance if Role.INTERRUPTED in role else 0
            if not self.tiers.displace(Tier.DEVICE, len(partial) + self.state_blocks, checkpoint.value, saves=saves):
                if not checkpoint.places:
                    self._tree.remove(checkpoint)
                return
            pool.hold(full)
            copy, state = pool.take(len(partial)), pool.take(self.state_blocks)
            if settle and state:
                self._copier.settle(slot)
            self._copier.copy(End(Tier.DEVICE, partial, slot), End(Tier.DEVICE, copy, state))
            self.tiers.place(checkpoint, Tier.DEVICE, Place(full + copy, state))
        if role != Role.SPARE:
            self.tiers.offer(checkpoint)

    def _load(
        self,
        checkpoint: Checkpoint,
        source: End,
        target: End,
        table: PageTable,
        keys: list[bytes],
        position: int,
        loaded: Callable[[bool], None],
    ) -> None:
        """Straight into the lane's slot and pages, so that a restore needs no more room than a recomputation."""
        tier = source.tier

        def done(nbytes: int | None) -> None:
            self._loading.remove(tier)
            self.tiers.end_reading(checkpoint, tier)
            table.is_loading = False
            if nbytes is None:
                self.tiers.stats.failed_loads += 1
                if not self.tiers.is_read(checkpoint, tier):
                    self.tiers.drop(checkpoint, tier)
            else:
                self.pages.share(table, keys)
                self.tiers.stats.tiers[tier].bytes_read += nbytes
                self._count_hit(tier, position)
            loaded(nbytes is not None)

        self._loading.add(tier)
        self.tiers.begin_reading(checkpoint, tier)
        self._copier.start(checkpoint.path, source, target, done)

    def _count_hit(self, tier: Tier, position: int) -> None:
        self.tiers.stats.tiers[tier].hits += 1
        self.tiers.stats.tiers[tier].hit_tokens += position
