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


@dataclass(frozen=True)
class Dense:
    """A linear map in the flat head."""

    inputs: Span  # the weight matrix: a row of inputs for each output
    outputs: Span  # the bias
    first_unit: int


@dataclass(frozen=True)
class Side:
    """Users or items: their table, their packed gradient rows, and their half of layer 1."""

    mlp: Span
    gmf: Span
    mlp_gradient: Span
    gmf_gradient: Span
    half: Dense


@dataclass(frozen=True, eq=False)  # cached, so that a launch need only hash its identity
class Plan:
    user: Side
    item: Side
    layers: tuple[Dense, ...]  # those after the first
    depth: int  # of the whole tower
    output: Dense  # from the last layer to the logit
    gmf_output: Span
    has_output: bool
    cosine: bool
    drop_below: int
    keep_scale: float
    replica_stride: int  # the head's size, rounded up so that atomics can be four floats wide
    precision: Precision


def plan_of(model: Model, max_block: int) -> Plan:
    parts = (*model.user, *model.item)
    strides = tuple(0 if part is None else part.stride(0) for part in parts)
    return lay_out(model.architecture, strides, model.precision, max_block)


@cache
def lay_out(
    shape: Architecture, strides: tuple[int, ...], precision: Precision, max_block: int
) -> Plan:
    def span(start: int, width: int, stride: int = 0) -> Span:
        return Span(start, width, stride, min(padded(width), max_block))

    def gmf_span(start: int, stride: int = 0) -> Span:
        block = padded(shape.factors, least=4 if shape.hidden else MIN_DOT)
        return Span(start, shape.factors, stride, min(block, max_block))

    def side(index: int) -> Side:
        dim = shape.mlp_dim
        bias = span(shape.layers[0].bias, shape.hidden[0]) if shape.hidden else span(0, 0)
        return Side(
            mlp=span(0, dim, strides[2 * index]),
            gmf=gmf_span(0, strides[2 * index + 1]),
            mlp_gradient=span(0, dim, shape.width),
            gmf_gradient=gmf_span(dim, shape.width),
            half=Dense(span(index * dim, dim, 2 * dim), bias, 0),
        )

    last = shape.gmf_output - shape.tower_output
    return Plan(
        user=side(0),
        item=side(1),
        layers=tuple(
            Dense(span(weight, inputs, inputs), span(bias, outputs), first_unit)
            for inputs, outputs, weight, bias, first_unit in shape.layers[1:]
        ),
        depth=len(shape.hidden),
        output=Dense(span(shape.tower_output, last, last), span(shape.output_bias, 1), 0),
        gmf_output=gmf_span(shape.gmf_output),
        has_output=shape.has_output,
        cosine=shape.cosine,
        drop_below=drop_threshold(shape.dropout),
        keep_scale=1 / (1 - shape.dropout),
        replica_stride=-(-shape.head_size // 16) * 16,
        precision=precision,
    )
