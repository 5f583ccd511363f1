"""The shape of a model, and where each of its dense weights lies in one flat vector."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

BATCH_NORM_EPS = 1e-5
COSINE_EPS = 1e-12  # a GMF part is divided by max(its norm, this)


class Layer(NamedTuple):
    """One layer of the tower: its widths, and its offsets into the flat head."""

    inputs: int
    outputs: int
    weight: int  # [outputs, inputs]; the first layer's inputs are user, then item
    bias: int  # [outputs]; BatchNorm's scale and shift follow it
    first_unit: int  # units in the layers before; indexes dropout masks and batch statistics

    def weight_of(self, head: Tensor) -> Tensor:
        return head[self.weight : self.bias].view(self.outputs, self.inputs)

    def bias_of(self, head: Tensor) -> Tensor:
        return head[self.bias : self.bias + self.outputs]

    def norm_of(self, head: Tensor) -> Tensor:
        """[2, outputs]: scale and shift."""
        return head[self.bias + self.outputs : self.bias + 3 * self.outputs].view(2, self.outputs)


@dataclass(frozen=True)
class Architecture:
    """What a kernel is specialised on.

    `batch_norm` and `dropout` describe training. At inference the caller folds BatchNorm into the
    next layer and clears both.
    """

    factors: int  # 0 without a GMF part
    mlp_dim: int  # 0 without a tower
    hidden: tuple[int, ...]
    has_output: bool = True  # False for MF: unit output weights, no bias, an empty head
    cosine: bool = False
    batch_norm: bool = False
    dropout: float = 0.0

    @property
    def width(self) -> int:
        """The width of a packed row, whose MLP part comes first."""
        return self.mlp_dim + self.factors

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        layers = []
        inputs, offset, first_unit = 2 * self.mlp_dim, 0, 0
        for outputs in self.hidden:
            layers.append(Layer(inputs, outputs, offset, offset + outputs * inputs, first_unit))
            offset += outputs * (inputs + (3 if self.batch_norm else 1))
            inputs, first_unit = outputs, first_unit + outputs
        return tuple(layers)

    @cached_property
    def tower_output(self) -> int:
        """Offset of the output weights that read the last layer."""
        vectors = 3 if self.batch_norm else 1
        return sum(layer.outputs * (layer.inputs + vectors) for layer in self.layers)

    @property
    def gmf_output(self) -> int:
        """Offset of the output weights that read the GMF product."""
        return self.tower_output + (self.hidden[-1] if self.hidden else 0)

    @property
    def output_bias(self) -> int:
        return self.gmf_output + self.factors

    @cached_property
    def head_size(self) -> int:
        return self.output_bias + 1 if self.has_output else 0

    @property
    def shares_negatives(self) -> bool:
        """Whether negatives shared by a batch reduce to one matmul that fits a kernel's tile."""
        return not self.hidden and self.factors <= 512
