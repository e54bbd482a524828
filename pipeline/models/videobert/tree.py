"""Visual words: the leaves of a tree of k-means centroids."""

import torch
from torch import Tensor, nn

_ITERATIONS = 25
_ROWS_AT_ONCE = 16384


class WordTree(nn.Module):
    centroids: Tensor
    """`(inner nodes, branches, width)`, breadth first: node n's children are the nodes `n * branches + 1` onwards."""

    def __init__(self, levels: int, branches: int, width: int) -> None:
        super().__init__()
        self.levels, self.branches = levels, branches
        self.register_buffer("centroids", torch.zeros((branches**levels - 1) // (branches - 1), branches, width))

    def leaves(self) -> Tensor:
        return self.centroids.flatten(0, 1)[-(self.branches**self.levels) :]

    def forward(self, features: Tensor) -> Tensor:
        """`(rows,)` visual words. Each feature goes to its nearest child at every level."""
        features = features.detach().float()
        # All rows meet the root's children, so one product serves even a flat tree. Autocast leaves doubles alone.
        nodes = 1 + torch.cdist(features.double(), self.centroids[0].double()).argmin(1)
        for _ in range(1, self.levels):
            distances = (self.centroids.index_select(0, nodes) - features[:, None]).square().sum(2)
            nodes = nodes * self.branches + 1 + distances.argmin(1)
        return nodes - len(self.centroids)

    def fit(self, features: Tensor, seed: int) -> None:
        """`features` may be fp16: only a part of them at a time is widened."""
        generator = torch.Generator().manual_seed(seed)
        members = [torch.arange(len(features))]
        for node in range(len(self.centroids)):
            rows = members[node]
            if len(rows):
                self.centroids[node], nearest = _k_means(features, rows, self.branches, generator)
            else:
                self.centroids[node], nearest = self.centroids.flatten(0, 1)[node - 1], rows
            members += [rows[nearest == branch] for branch in range(self.branches)]


def _k_means(features: Tensor, rows: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The centroids of these rows, and each row's nearest. A centroid that loses all its rows stays where it is."""
    seeds = features[rows[torch.randperm(len(rows), generator=generator)[:_ROWS_AT_ONCE]]].float()
    centroids, nearest = _spread_out(seeds, count, generator), torch.full_like(rows, -1)
    for _ in range(_ITERATIONS):
        sums, before, chosen = torch.zeros_like(centroids), nearest, []
        for some in rows.split(_ROWS_AT_ONCE):
            chunk = features[some].float()
            chosen.append(torch.cdist(chunk, centroids).argmin(1))
            sums.index_add_(0, chosen[-1], chunk)
        nearest = torch.cat(chosen)
        sizes = nearest.bincount(minlength=count)[:, None]
        centroids = torch.where(sizes > 0, sums / sizes, centroids)
        if torch.equal(nearest, before):
            break
    return centroids, nearest


def _spread_out(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """k-means++: each next centroid is drawn by its squared distance from those before it."""
    chosen, distances = [points[0]], torch.full((len(points),), torch.inf)
    while len(chosen) < count:
        distances = distances.minimum((points - chosen[-1]).square().sum(1))
        chosen.append(points[int(torch.multinomial(distances + 1e-30, 1, generator=generator))])
    return torch.stack(chosen)
