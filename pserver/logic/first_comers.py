"""What a shard notices by comparing the trainers of one sync round."""

from collections.abc import Hashable, Mapping

from pserver.logic.members import Image, Member


class FirstComers:
    """Remembers who was the first with each key, for the latest round only."""

    def __init__(self) -> None:
        self._round = -1
        self._members: dict[Hashable, Member] = {}

    def first_with(self, key: Hashable, member: Member) -> Member:
        if member.round != self._round:
            self._round, self._members = member.round, {}
        return self._members.setdefault(key, member)

    def image(self, version: int) -> Image:
        pairs = self._members.items() if self._round >= version else ()
        return self._round, [(key, member.id, member.name) for key, member in pairs]

    def take_over(self, image: Image, members: Mapping[str, Member]) -> None:
        self._round, firsts = image
        for key, trainer, name in firsts:
            member = members.get(trainer) or Member(trainer, name, self._round, True)
            self._members[tuple(key) if isinstance(key, list) else key] = member


def warn_of_same_data(*pair: Member) -> None:
    for member, other in (pair, pair[::-1]):
        member.warnings = member.warnings or (
            f"the first gradients of {member.name} and {other.name} are identical, so they seem to "
            "read the same data. Split it between them: with trainer_client.torch.share, with "
            "Client.tasks, or by $RANK",
        )
