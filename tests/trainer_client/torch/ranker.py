"""One model in two builds: on tables with scattered 64-bit ids, and on torch's own modules."""

import torch
from torch import nn

from tests.trainer_client.torch.loops import assert_same
from trainer_client.torch import Embedding, EmbeddingBag

IDS = torch.tensor([0, -1, 2**63 - 1, -(2**63), *(7**k for k in range(8, 20))])
PADDING = 1  # an index into IDS


class Ranker(nn.Module):
    def __init__(self, *, remote):
        super().__init__()
        self.remote = remote
        if remote:
            options = {"padding_idx": IDS[PADDING], "init_std": 1}
            users, items = Embedding("users", 4, **options), EmbeddingBag("history", 4, **options)
        else:
            options = {"padding_idx": PADDING, "sparse": True}
            users, items = (
                kind(len(IDS), 4, **options) for kind in (nn.Embedding, nn.EmbeddingBag)
            )
        self.tables = nn.ModuleDict({"users": users, "history": items})
        torch.manual_seed(0)
        self.head = nn.Linear(4, 1)

    def forward(self, number, history=True, rows=slice(None)):
        """The loss on a seeded batch with repeated ids, which reads `users` twice."""
        generator = torch.Generator().manual_seed(number)
        indices = torch.randint(len(IDS), (6, 5), generator=generator)[rows]
        ids = IDS[indices] if self.remote else indices
        hidden = self.tables["users"](ids[:, 0]) * self.tables["users"](ids[:, 1])
        if history:
            hidden = hidden + self.tables["history"](ids[:, 2:])
        return (self.head(hidden)[:, 0] - indices[:, 0] / 8).square().mean()

    def _rows(self, client):
        rows = {
            name: torch.tensor(client.get_rows(name, IDS, create=False)) for name in self.tables
        }
        return {f"{n}.weight": r.index_fill(0, torch.tensor(PADDING), 0) for n, r in rows.items()}

    def like(self, remote, client):
        self.tables.load_state_dict(self._rows(client))
        self.head.load_state_dict(remote.head.state_dict())
        return self

    def assert_matches(self, remote, client):
        assert_same(self._rows(client), self.tables, 1e-5)
        assert_same(remote.head, self.head, 1e-5)
