"""Where the explorer's map puts each voice."""

import numpy as np
import torch

_SAMPLE = 800  # vectors that t-SNE places; its time grows with their square


def flatten(vectors: np.ndarray) -> np.ndarray:
    """Return points `(N, 2)` that are close where the vectors `(N, D)` are. NaN stays NaN.

    A sample is laid out by t-SNE, and each other vector goes among the five most like it.
    """
    points, known = np.full((len(vectors), 2), np.nan), np.isfinite(vectors).all(axis=1)
    if known.any():
        rows = torch.tensor(vectors[known], dtype=torch.float32)
        sample = rows[np.random.default_rng(0).permutation(len(rows))[:_SAMPLE]]
        placed, found = _tsne(sample), []
        for block in rows.split(4096):
            distances, nearest = torch.cdist(block, sample).topk(min(5, len(sample)), largest=False)
            weights = torch.softmax(-6 * torch.log(distances + 1e-6), dim=1)
            found.append((weights[..., None] * placed[nearest]).sum(dim=1))
        # t-SNE shrinks a small group to one dot, so every point is shaken a little.
        shake = np.random.default_rng(0).uniform(-0.02, 0.02, (len(rows), 2))
        points[known] = torch.cat(found).numpy() + shake * np.ptp(placed.numpy(), axis=0)
    return points


def _tsne(vectors: torch.Tensor) -> torch.Tensor:
    """Run t-SNE, with each vector's kth nearest neighbour weighted 1/k."""
    n = len(vectors)
    ranks = torch.cdist(vectors, vectors).fill_diagonal_(torch.inf).argsort().argsort() + 1
    wanted = (ranks <= 30) / ranks
    wanted = (wanted + wanted.T) / (2 * wanted.sum())
    points = torch.tensor(np.random.default_rng(0).normal(0, 0.01, (n, 2)), dtype=torch.float32)
    speed = torch.zeros_like(points)
    for step in range(250):
        near = 1 / (1 + torch.cdist(points, points).square())
        pull = ((4 if step < 100 else 1.5) * wanted - near / near.sum()) * near
        speed = 0.8 * speed + n / 4 * (pull @ points - pull.sum(dim=1, keepdim=True) * points)
        points = points + speed
    return points
