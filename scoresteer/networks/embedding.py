"""The noise level and the condition, as one vector per sample and as tokens to attend to."""

import torch
from torch import Tensor, nn

from scoresteer.diffusion.conditions import Condition, fields


class TimeEmbedding(nn.Module):
    """An MLP on sines and cosines of the noise fraction u (B,), with frequencies from 1 to 100."""

    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, 2, 32), persistent=False)
        self.mlp = nn.Sequential(nn.Linear(64, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, u: Tensor) -> Tensor:
        angles = u[:, None] * self.frequencies
        return self.mlp(torch.cat([angles.cos(), angles.sin()], 1))


class Embedding(nn.Module):
    """(u, condition) -> (B, width): time plus each condition, with a learned vector for each null one.

    `label` is the number of classes, `vector` and `text` the widths of those conditions; 0 leaves one out.
    Use it in your own network to get condition dropout and guidance for free.
    """

    def __init__(self, width: int, label: int = 0, vector: int = 0, text: int = 0) -> None:
        super().__init__()
        self.sizes = {"label": label, "vector": vector, "text": text}
        self.time = TimeEmbedding(width)
        self.label = nn.Embedding(label + 1, width) if label else None  # row 0 is the null label
        self.vector = _Continuous(vector, width) if vector else None
        self.text = _Continuous(text, width, normalise=True) if text else None

    def forward(self, u: Tensor, condition: Condition) -> Tensor:
        return self.with_tokens(u, condition)[0]

    def with_tokens(self, u: Tensor, condition: Condition) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """The embedding, and for text its tokens (B, 1 + L, width) with the mask of those that are there.

        The first token is the mean of the text, or the null vector: attention always has a key.
        """
        given, embedding, context = fields(condition), self.time(u), None
        if self.label is not None:
            embedding = embedding + (
                self.label(given["label"] + 1) if "label" in given else self.label.weight[0]
            )
        if self.vector is not None:
            vector = given["vector"].reshape(len(u), 1, -1) if "vector" in given else None
            embedding = embedding + self.vector(vector, len(u))[0][:, 0]
        if self.text is not None:
            context = self.text(given.get("text"), len(u))
            embedding = embedding + context[0][:, 0]
        return embedding, context


class _Continuous(nn.Module):
    """Rows (B, L, D), of which NaN ones are absent -> their mean embedding, then each one's, and a mask."""

    def __init__(self, features: int, width: int, normalise: bool = False) -> None:
        super().__init__()
        norm = nn.LayerNorm(features) if normalise else nn.Identity()  # text encoders differ widely in scale
        self.mlp = nn.Sequential(norm, nn.Linear(features, width), nn.SiLU(), nn.Linear(width, width))
        self.null, self.features = nn.Parameter(torch.randn(width)), features

    def forward(self, rows: Tensor | None, batch: int) -> tuple[Tensor, Tensor]:
        if rows is None:
            rows = self.null.new_full((batch, 1, self.features), torch.nan)
        present = ~rows[..., :1].isnan()
        tokens = self.mlp(rows.nan_to_num().to(self.null.dtype))
        count = present.sum(1, keepdim=True)
        mean = torch.where(count > 0, (tokens * present).sum(1, keepdim=True) / count.clamp(min=1), self.null)
        return torch.cat([mean, tokens], 1), torch.cat([count >= 0, present], 1)[..., 0]
