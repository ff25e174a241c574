"""How far one model's outputs are from another's, summed over samples."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

EXCLUDED = -1e30  # a logit below this, or minus infinity, rules its token out
ROWS = 64  # positions that are worked on at once, since a vocabulary can be large


@dataclass
class Energy:
    signal: float = 0.0
    noise: float = 0.0

    def add(self, original: Any, converted: Any) -> None:
        self.signal += float(original.double().square().sum())
        self.noise += float((converted.double() - original).square().sum())

    @property
    def sqnr_db(self) -> float:
        if not (self.noise and self.signal):
            return -math.inf if self.noise else math.inf
        return 10 * math.log10(self.signal / self.noise)


@dataclass
class Predictions:
    """The sums behind the KL divergence, the top-1 agreement and the two perplexities."""

    positions: int = 0
    divergence: float = 0.0
    squared_divergence: float = 0.0
    agreeing: int = 0
    targets: int = 0
    original_loss: float = 0.0
    converted_loss: float = 0.0

    def add(self, original: Any, converted: Any, targets: Any, energy: Energy) -> None:
        """Take logits of the shape [positions, classes]."""
        for first in range(0, len(original), ROWS):
            a, b = (logits[first : first + ROWS].double() for logits in (original, converted))
            possible = a > EXCLUDED
            energy.add(_centred(a, possible), _centred(b, possible))
            log_p, log_q = a.log_softmax(-1), b.log_softmax(-1)
            # KL(p || q) = sum of p * (log p - log q), in nats
            divergences = (log_p.exp() * (log_p - log_q)).where(possible, 0).sum(-1)
            self.divergence += float(divergences.sum())
            self.squared_divergence += float(divergences.square().sum())
            self.agreeing += int((a.argmax(-1) == b.argmax(-1)).sum())
            self.positions += len(a)
            if targets is not None:
                right = targets[first : first + ROWS, None]
                self.original_loss -= float(log_p.gather(-1, right).sum())
                self.converted_loss -= float(log_q.gather(-1, right).sum())
                self.targets += len(right)

    def as_dict(self) -> dict[str, Any]:
        count, perplexity, standard_error = self.positions, None, None
        if count > 1:
            spread = max(0.0, self.squared_divergence - self.divergence**2 / count)
            standard_error = math.sqrt(spread / (count - 1) / count)
        if self.targets:
            losses = torch.tensor([self.original_loss, self.converted_loss], dtype=torch.float64)
            both = (losses / self.targets).exp().tolist()
            perplexity = dict(zip(("original", "converted"), both, strict=True))
        return {
            "positions": count,
            "kl": max(0.0, self.divergence / count) if count else None,
            "kl_error": standard_error,
            "top1_agreement": self.agreeing / count if count else None,
            "perplexity": perplexity,
        }


def _centred(logits: Any, possible: Any) -> Any:
    """Take out the mean of the logits, since a number added to all changes no prediction."""
    kept = logits.where(possible, 0)
    return (kept - kept.sum(-1, keepdim=True) / possible.sum(-1, keepdim=True)).where(possible, 0)
