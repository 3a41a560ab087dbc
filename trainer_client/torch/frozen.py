"""Frozen parameters in an optimizer's groups, which a step pulls only if others train them."""

from collections.abc import Sequence

from trainer_client import adapters
from trainer_client.client import Client
from trainer_client.torch.mirror import Entry

_LONGEST_GAP = 64  # pushes between two checks


class Frozen:
    """Others' training shows in a parameter's count of updates, which is cheap to read."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._counts: dict[str, int] = {}  # of those that were frozen since they were last pulled
        self._trained_by_others: set[str] = set()
        self._pushes: dict[int, int] = {}

    def is_pulled(self, entry: Entry) -> bool:
        """Whether every step pulls it."""
        return not (entry.is_frozen and entry.is_watched) or entry.name in self._trained_by_others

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
        """Those that steps skip, and that have had updates. The caller must pull them."""
        skipped = [entry for entry in entries if not self.is_pulled(entry)]
        if not skipped:
            return []
        counts = adapters.read_counts(self._client, [entry.name for entry in skipped])
        moved = [entry for entry in skipped if counts[entry.name] != self._counts.get(entry.name)]
        self._trained_by_others |= {entry.name for entry in moved} & self._counts.keys()
        self.note_counts(counts)
        return moved
