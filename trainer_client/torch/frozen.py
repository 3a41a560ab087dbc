"""Frozen parameters in an optimizer's groups, which a step pulls only if others change them."""

from collections import Counter
from collections.abc import Sequence

from trainer_client import adapters
from trainer_client.client import Client
from trainer_client.torch.mirror import Entry

_LONGEST_GAP = 64  # pushes between two checks


class Frozen:
    """Changes show in a parameter's counts of updates and of writes, which are cheap to read.

    One that this trainer has just written itself stays its own, as a buffer does.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._counts: dict[str, int] = {}  # of those that were frozen since they were last pulled
        self._writes: Counter[str] = Counter()
        self._written_here: set[str] = set()  # since the last check
        self._is_skipping = adapters.counts_writes(client)
        self._trained_by_others: set[str] = set()
        self._pushes: dict[int, int] = {}

    def is_pulled(self, entry: Entry) -> bool:
        """Whether every step pulls it."""
        return not self._is_skipping or self.is_searched(entry)

    def is_searched(self, entry: Entry) -> bool:
        """Whether every step searches it for edits."""
        return not (entry.is_frozen and entry.is_watched) or entry.name in self._trained_by_others

    def note_writes(self) -> None:
        """Before the trainer pulls all weights."""
        self._writes = adapters.read_writes(self._client)

    def note_sent(self, entries: Sequence[Entry]) -> None:
        self._written_here.update(entry.name for entry in entries)

    def note_counts(self, counts: dict[str, int]) -> None:
        """Of parameters whose weights the trainer has, or is about to pull."""
        self._counts |= counts

    def note_push(self, pulled: Sequence[Entry], skipped: Sequence[Entry]) -> bool:
        """Returns whether to look for `outdated` ones: after pushes 1, 2, 4 and so on."""
        for entry in pulled if self._counts else ():
            self._counts.pop(entry.name, None)
        if not skipped:
            return False
        key = id(skipped[0])  # parts that take turns each get theirs
        pushes = self._pushes[key] = self._pushes.get(key, 0) + 1
        return pushes.bit_count() == 1 or pushes % _LONGEST_GAP == 0

    def outdated(self, entries: Sequence[Entry]) -> list[Entry]:
        """Those that steps skip, and that others have changed. The caller must pull them."""
        skipped = [entry for entry in entries if not self.is_pulled(entry)]
        if not skipped:
            return []
        counts = adapters.read_counts(self._client, [entry.name for entry in skipped])
        moved = {name for name, count in counts.items() if count != self._counts.get(name)}
        self._trained_by_others |= moved & self._counts.keys()
        self.note_counts(counts)
        writes = adapters.read_writes(self._client)
        for name in counts:
            if writes[name] != self._writes[name] and name not in self._written_here:
                moved.add(name)
            self._writes[name] = writes[name]
            self._written_here.discard(name)
        return [entry for entry in skipped if entry.name in moved]
