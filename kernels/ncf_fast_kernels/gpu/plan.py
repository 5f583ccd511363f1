"""Where everything lies, as compile-time constants. Kernels take these as `tl.constexpr`.

Strides are constants too: Triton proves a run-time stride aligned only if 16 divides it, and would
read a row of 40 floats one float at a time.
"""

from dataclasses import dataclass
from functools import cache

from ..architecture import Architecture
from ..contract import Model, Precision
from ..counter import drop_threshold

MIN_DOT = 16  # the least inner size of tl.dot


def padded(width: int, least: int = MIN_DOT) -> int:
    return max(least, 1 << max(width - 1, 0).bit_length())


@dataclass(frozen=True)
class Span:
    """`width` adjacent elements from `start`, in rows `stride` apart, taken `block` at a time."""

    start: int
    width: int
    stride: int
    block: int

    @property
    def chunks(self) -> int:
        return -(-self.width // self.block)

    @property
    def scratch(self) -> "Span":
        """The same columns in a contiguous matrix of their own."""
        return Span(0, self.width, self.width, self.block)

    @property
    def element(self) -> "Span":
        """A single element, as a row of its own."""
        return Span(0, 1, 1, 1)


@dataclass(frozen=True)
class Dense:
    """A linear map in the flat head."""

    inputs: Span  # the weight matrix: a row of inputs for each output
    outputs: Span  # the bias
    first_unit: int


@dataclass(frozen=True)
class TablePlan:
    """Users or items: the two parts of their table, and of their packed gradient rows."""

    mlp: Span
    gmf: Span
    mlp_gradient: Span
    gmf_gradient: Span


@dataclass(frozen=True, eq=False)  # cached, so that a launch need only hash its identity
class Plan:
    user: TablePlan
    item: TablePlan
    maps: tuple[Dense, ...]  # the users' half of layer 1, the items' half, and then later layers
    depth: int  # of the whole tower
    tower_output: Span  # the output weights that read the last layer
    gmf_output: Span  # those that read the GMF product
    output_bias: int
    layers_stride: int  # of `Partials.layers`
    output_stride: int  # of `Partials.output`
    has_output: bool
    cosine: bool
    batch_norm: bool
    drop_below: int
    keep_scale: float
    precision: Precision


def aligned(size: int) -> int:
    """Round a row's length up, so that the next row can be read four floats at a time."""
    return -(-size // 16) * 16


def plan_of(model: Model, max_block: int, max_gmf_block: int) -> Plan:
    parts = (*model.user, *model.item)
    strides = tuple(0 if part is None else part.stride(0) for part in parts)
    return lay_out(model.architecture, strides, model.precision, max_block, max_gmf_block)


@cache
def lay_out(
    shape: Architecture,
    strides: tuple[int, ...],
    precision: Precision,
    max_block: int,
    max_gmf_block: int,
) -> Plan:
    def span(start: int, width: int, stride: int = 0) -> Span:
        return Span(start, width, stride, min(padded(width), max_block))

    def gmf_span(start: int, stride: int = 0) -> Span:
        block = padded(shape.factors, least=4 if shape.hidden else MIN_DOT)
        return Span(start, shape.factors, stride, min(block, max_gmf_block))

    def side(index: int) -> TablePlan:
        return TablePlan(
            mlp=span(0, shape.mlp_dim, strides[2 * index]),
            gmf=gmf_span(0, strides[2 * index + 1]),
            mlp_gradient=span(0, shape.mlp_dim, shape.width),
            gmf_gradient=gmf_span(shape.mlp_dim, shape.width),
        )

    maps = []
    for index, layer in enumerate(shape.layers):
        bias = span(layer.bias, layer.outputs)
        inputs = layer.inputs if index else shape.mlp_dim
        for start in range(layer.weight, layer.weight + layer.inputs, inputs):
            maps.append(Dense(span(start, inputs, layer.inputs), bias, layer.first_unit))
    return Plan(
        user=side(0),
        item=side(1),
        maps=tuple(maps),
        depth=len(shape.hidden),
        tower_output=span(shape.tower_output, shape.gmf_output - shape.tower_output),
        gmf_output=gmf_span(shape.gmf_output),
        output_bias=shape.output_bias,
        layers_stride=aligned(shape.tower_output),
        output_stride=aligned(shape.head_size - shape.tower_output),
        has_output=shape.has_output,
        cosine=shape.cosine,
        batch_norm=shape.batch_norm,
        drop_below=drop_threshold(shape.dropout),
        keep_scale=1 / (1 - shape.dropout),
        precision=precision,
    )
