"""Dense layers, tables and layers that only pass values on."""

from __future__ import annotations

from typing import Any

from zyxc.errors import ShapeError
from zyxc.graph.dtypes import AnyDType
from zyxc.nn.arguments import require_between, require_sizes
from zyxc.nn.module import Module
from zyxc.nn.weights import Maker
from zyxc.tensor.tensor import Tensor


class Linear(Module):
    """`x @ weight.T + bias`.

    >>> Linear(4, 3)(Tensor.ones(2, 4)).shape
    (2, 3)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        require_sizes(self, 0, in_features=in_features, out_features=out_features)
        make = Maker.of(self, device, dtype)
        self.in_features, self.out_features = in_features, out_features
        self.weight = make.for_fan_in(in_features, out_features, in_features)
        self.bias = make.for_fan_in(in_features, out_features) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return x.linear(self.weight, self.bias)


class Embedding(Module):
    """A table with one row for each id. The row `padding_idx` starts as zeros and stays put."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        require_sizes(self, num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        table = Tensor.randn(num_embeddings, embedding_dim)
        if padding_idx is not None:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise IndexError(
                    f"Embedding: padding_idx {padding_idx} is outside its {num_embeddings} rows"
                )
            padding_idx %= num_embeddings
            table = table.masked_fill(Tensor.arange(num_embeddings)[:, None] == padding_idx, 0.0)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx
        self.weight = Maker.of(self, device, dtype).parameter(table)

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None
    ) -> Embedding:
        table = Tensor(embeddings)
        if table.ndim != 2:
            raise ShapeError(f"from_pretrained needs one row for each id, got shape {table.shape}")
        layer = cls(table.shape[0], table.shape[1], padding_idx)
        layer.weight = Maker.of(layer, None, table.dtype).parameter(table)
        return layer.requires_grad_(not freeze)

    def forward(self, ids: Tensor) -> Tensor:
        return ids.embedding(self.weight, self.padding_idx)


class Identity(Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes any arguments, so that it can stand in for another layer."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(self.start_dim, self.end_dim)


class Dropout(Module):
    """In training, zeroes each element with probability `p` and scales up the others."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        require_between(self, 0, 1, p=p)
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return x.dropout(self.p, self.p > 0 and self.training)


class Dropout2d(Dropout):
    """Dropout of whole channels."""

    def forward(self, x: Tensor) -> Tensor:
        return x.dropout2d(self.p, self.p > 0 and self.training)
