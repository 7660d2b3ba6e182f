"""Which checkpoints each tier holds: writing them down, and evicting them. There is no I/O here.

A checkpoint is whole in each tier that has it. Checkpoints are written to the lower tiers while nobody needs their
room, one at a time to each, so that an eviction seldom has anything to copy.
"""

from collections import Counter
from collections.abc import Iterable

from .copies import Copier, End
from .pool import BlockPool
from .stats import CacheStats
from .tree import Checkpoint, Place, Tier, Tree

_WORTH_WAITING_FOR_THE_DISK = 1024  # tokens; fewer are computed in about the time that their state takes to write


class Tiers:
    def __init__(self, pools: dict[Tier, BlockPool], copier: Copier, *, has_disk: bool, discount: int) -> None:
        """On the device, a checkpoint that a lower tier also has counts for `discount` less."""
        self.tree = Tree()
        self.pools = pools
        self.lower = [Tier.HOST] * (Tier.HOST in pools) + [Tier.DISK] * has_disk
        self.stats = CacheStats()
        self.copies_done = 0
        self._copier = copier
        self._discount = discount
        self._unwritten: dict[Tier, dict[Checkpoint, None]] = {Tier.HOST: {}, Tier.DISK: {}}
        self._writing: dict[Tier, Checkpoint] = {}
        self._readers: Counter[tuple[Checkpoint, Tier]] = Counter()

    @property
    def is_quiet(self) -> bool:
        return not self._readers

    def place(self, checkpoint: Checkpoint, tier: Tier, place: Place) -> None:
        """It takes over a hold on each of the blocks."""
        checkpoint.places[tier] = place
        self.stats.tiers[tier].checkpoints += 1

    def drop(self, checkpoint: Checkpoint, tier: Tier) -> None:
        if (place := checkpoint.places.pop(tier, None)) is None:
            return
        if tier in self.pools:
            self.pools[tier].release(place.pages + place.state)
        self.stats.tiers[tier].checkpoints -= 1
        self.stats.tiers[tier].evictions += 1
        if Tier.DEVICE not in checkpoint.places:
            self._unwritten[Tier.HOST].pop(checkpoint, None)
            if Tier.HOST not in checkpoint.places:
                self._unwritten[Tier.DISK].pop(checkpoint, None)
        if not checkpoint.places:
            self.tree.remove(checkpoint)

    def drop_above(self, floor: Tier) -> None:
        """Leaves nothing idle in the tiers above. No copy may be under way."""
        for tier, pool in self.pools.items():
            if tier is not floor:
                for checkpoint in list(self.tree):
                    self.drop(checkpoint, tier)
                pool.forget_idle()

    def make_room(self, count: int, *, last: Checkpoint | None = None) -> bool:
        """Frees `count` of the device's blocks for a lane. Any checkpoint goes, `last` after all others.

        One that is about to be written down is spared, and so False means to ask again once a copy is done.
        """
        pool, is_waiting = self.pools[Tier.DEVICE], False
        if pool.free >= count:
            return True
        for checkpoint in sorted(self._residents(Tier.DEVICE), key=lambda checkpoint: checkpoint is last):
            if self.is_read(checkpoint, Tier.DEVICE) or self._deserves_wait(checkpoint):
                is_waiting = True
            elif not is_waiting or (len(checkpoint.places) > 1 and checkpoint is not last):
                self.drop(checkpoint, Tier.DEVICE)
                if pool.free >= count:
                    return True
        if not is_waiting:
            return False
        self.write_behind()
        # The lower tiers may have declined. Then they have evicted nothing, so `last` is still there.
        return self.is_quiet and self.make_room(count, last=last)

    def displace(self, tier: Tier, count: int, value: int, *, saves: int = 0) -> bool:
        """Frees `count` blocks for a checkpoint at the expense of less valuable ones, or else evicts nothing.

        A more valuable one may go too, if going back to its parent would cost fewer tokens than the new one `saves`.
        """
        pool = self.pools[tier]
        if pool.free >= count:
            return True
        residents = [checkpoint for checkpoint in self._residents(tier) if not self.is_read(checkpoint, tier)]
        victims = [checkpoint for checkpoint in residents if self._worth(checkpoint, tier) <= value]
        staying = set(residents[len(victims) :])
        cheap = [other for other in residents if {other, other.parent} <= staying and other.advance < saves]
        victims += sorted(cheap, key=lambda checkpoint: checkpoint.advance)[:1]
        places = (victim.places[tier] for victim in victims)
        if (needed := pool.fewest_to_release((place.pages + place.state for place in places), count)) is None:
            return False
        for victim in victims[:needed]:
            self.drop(victim, tier)
        return True

    def offer(self, checkpoint: Checkpoint) -> None:
        """Puts one that is on the device in line for the lower tiers that lack it."""
        for tier in self.lower:
            if tier not in checkpoint.places and self._writing.get(tier) is not checkpoint:
                self._unwritten[tier][checkpoint] = None

    def withdraw(self, checkpoint: Checkpoint) -> None:
        for unwritten in self._unwritten.values():
            unwritten.pop(checkpoint, None)

    def write_behind(self) -> None:
        """Starts what can be started, the most valuable first. Each copy that ends starts the next."""
        for_host, for_disk = self._unwritten[Tier.HOST], self._unwritten[Tier.DISK]
        while for_host and Tier.HOST not in self._writing:
            checkpoint = _most_valuable(for_host)
            if not self._write_to_host(checkpoint) and Tier.DISK in self._writing:
                break  # the disk's source may be what is in the way
            del for_host[checkpoint]
        # From the host where possible, so that the slow disk does not tie up the device's blocks.
        ready = [other for other in for_disk if other not in for_host and other is not self._writing.get(Tier.HOST)]
        if ready and Tier.DISK not in self._writing:
            del for_disk[checkpoint := _most_valuable(ready)]
            self._write_to_disk(checkpoint)

    def is_read(self, checkpoint: Checkpoint, tier: Tier) -> bool:
        return (checkpoint, tier) in self._readers

    def begin_reading(self, checkpoint: Checkpoint, tier: Tier) -> None:
        self._readers[checkpoint, tier] += 1

    def end_reading(self, checkpoint: Checkpoint, tier: Tier) -> None:
        self._readers -= Counter([(checkpoint, tier)])
        self.copies_done += 1

    def _residents(self, tier: Tier) -> list[Checkpoint]:
        """In the order of eviction."""
        residents = [checkpoint for checkpoint in self.tree if tier in checkpoint.places]
        return sorted(residents, key=lambda checkpoint: self._worth(checkpoint, tier))

    def _worth(self, checkpoint: Checkpoint, tier: Tier) -> int:
        is_backed = tier is Tier.DEVICE and len(checkpoint.places) > 1
        return checkpoint.value - self._discount * is_backed

    def _deserves_wait(self, checkpoint: Checkpoint) -> bool:
        is_long = checkpoint.position >= _WORTH_WAITING_FOR_THE_DISK
        is_due = checkpoint in self._unwritten[Tier.HOST] or (is_long and checkpoint in self._unwritten[Tier.DISK])
        return is_due and len(checkpoint.places) == 1

    def _write_to_host(self, checkpoint: Checkpoint) -> bool:
        pool, source, keys = self.pools[Tier.HOST], checkpoint.places[Tier.DEVICE], checkpoint.path.keys
        if len(source.pages) + len(source.state) > pool.size:
            return False
        pages, missing = pool.find(keys, len(source.pages))
        present = [page for page in pages if page >= 0]
        pool.hold(present)
        if not self.displace(Tier.HOST, len(missing) + len(source.state), checkpoint.value - 1):
            pool.release(present)
            return False
        fresh, state = pool.take(len(missing)), pool.take(len(source.state))
        for index, page in zip(missing, fresh, strict=True):
            pages[index] = page

        def done(nbytes: int | None) -> None:
            if nbytes is None:
                pool.release(pages + state)
            else:
                for index in missing:
                    if index < len(keys):
                        pool.name(pages[index], keys[index])
                self.place(checkpoint, Tier.HOST, Place(pages, state))
            self._end_writing(Tier.DEVICE, Tier.HOST, nbytes)

        self._begin_writing(checkpoint, Tier.DEVICE, Tier.HOST)
        origin = End(Tier.DEVICE, [source.pages[index] for index in missing], source.state)
        self._copier.start(checkpoint.path, origin, End(Tier.HOST, fresh, state), done)
        return True

    def _write_to_disk(self, checkpoint: Checkpoint) -> None:
        tier = Tier.HOST if Tier.HOST in checkpoint.places else Tier.DEVICE
        source = checkpoint.places[tier]
        place = Place.on_disk(len(source.pages), len(source.state))

        def done(nbytes: int | None) -> None:
            if nbytes is not None:
                self.place(checkpoint, Tier.DISK, place)
            for other in list(self.tree):
                if Tier.DISK in other.places and not self._copier.is_on_disk(other.path):
                    self.drop(other, Tier.DISK)
            self._end_writing(tier, Tier.DISK, nbytes)

        self._begin_writing(checkpoint, tier, Tier.DISK)
        self._copier.start(checkpoint.path, End(tier, *source), End(Tier.DISK, *place), done)

    def _begin_writing(self, checkpoint: Checkpoint, source: Tier, target: Tier) -> None:
        self._writing[target] = checkpoint
        self.begin_reading(checkpoint, source)

    def _end_writing(self, source: Tier, target: Tier, nbytes: int | None) -> None:
        self.end_reading(self._writing.pop(target), source)
        self.stats.tiers[target].bytes_written += nbytes or 0
        self.write_behind()


def _most_valuable(checkpoints: Iterable[Checkpoint]) -> Checkpoint:
    return max(checkpoints, key=lambda checkpoint: checkpoint.value)
