"""Which ops may be run a second time on fp32 shadows.

Only aten ops that are known to be pure are listed. Any other op might draw random numbers, talk to
other ranks or read a workspace that was laid out for half, so it runs once.

So a fault inside one is missed, as is a lost update that a `_foreach` op makes to a buffer. Ops on
tensor subclasses and complex numbers run once too. Shadows use TF32 where the user's fp32 ops
would.
"""

import functools
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch


class OpKind(Enum):
    """How the shadow of an op's output is made."""

    VIEW = auto()
    """It shares its input's storage, and so its shadow."""
    OPAQUE = auto()
    """It runs once, and its outputs have no shadow."""
    ARITHMETIC = auto()
    """It runs again in fp32."""
    MOVE = auto()
    """It only copies values, so it runs again only if an input has a shadow."""
    CAST = auto()
    STEP = auto()
    """A step function such as `round`, which turns a near tie into a large difference."""
    COMPARISON = auto()
    SELECTION = auto()
    """Top-k and its kin. The shadow takes the real run's indices."""
    DROPOUT = auto()
    ATTENTION = auto()
    BATCH_NORM = auto()
    RNN_BACKWARD = auto()


_ATTENTION = " ".join(
    f"_scaled_dot_product_{kernel}{direction}"
    for kernel in (
        *("flash_attention", "flash_attention_for_cpu", "efficient_attention"),
        *("cudnn_attention", "fused_attention_overrideable"),
    )
    for direction in ("", "_backward")
)
_EFFICIENT_ATTENTION = "_efficient_attention_forward _efficient_attention_backward"
_ARITHMETIC = """
    mm addmm bmm baddbmm addbmm mv addmv dot addr _addmm_activation _euclidean_dist
    convolution convolution_backward
    sum nansum mean prod var std var_mean std_mean amax amin aminmax norm linalg_vector_norm
    logsumexp cumsum cumprod logcumsumexp trace linalg_cross _cdist_forward _cdist_backward
    _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    native_batch_norm_backward cudnn_batch_norm_backward _fused_rms_norm _fused_rms_norm_backward
    _weight_norm_interface _weight_norm_interface_backward native_dropout_backward
    gelu gelu_backward silu silu_backward mish mish_backward elu elu_backward celu glu glu_backward
    softplus softplus_backward leaky_relu leaky_relu_backward hardtanh hardtanh_backward
    hardswish hardswish_backward hardsigmoid hardsigmoid_backward threshold threshold_backward
    log_sigmoid_forward log_sigmoid_backward _prelu_kernel _prelu_kernel_backward
    nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss
    huber_loss_backward binary_cross_entropy_with_logits
    avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward _adaptive_avg_pool2d
    _adaptive_avg_pool2d_backward max_pool2d_with_indices max_pool2d_with_indices_backward
    max_pool3d_with_indices max_pool3d_with_indices_backward
    upsample_nearest1d upsample_nearest1d_backward upsample_nearest2d upsample_nearest2d_backward
    upsample_linear1d upsample_linear1d_backward upsample_bilinear2d upsample_bilinear2d_backward
    upsample_bicubic2d upsample_bicubic2d_backward upsample_trilinear3d
    upsample_trilinear3d_backward grid_sampler_2d grid_sampler_2d_backward
    reflection_pad1d_backward reflection_pad2d_backward replication_pad1d_backward
    replication_pad2d_backward col2im unfold_backward embedding_dense_backward
    index_add index_put _index_put_impl index_copy index_fill scatter scatter_add scatter_reduce
    masked_fill masked_scatter where copy fill zero floor_divide rsub abs
    arange linspace logspace full full_like new_full scalar_tensor
"""
_MOVES = """
    clone cat stack embedding index index_select gather masked_select take repeat flip roll tril
    triu constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    pixel_shuffle pixel_unshuffle im2col diag_embed slice_backward select_backward
    diagonal_backward slice_scatter select_scatter
"""
TESTS_FOR_OVERFLOW = frozenset({"isinf", "isposinf", "isnan"})
_KINDS = {
    name: kind
    for kind, names in {
        OpKind.VIEW: "_unsafe_view unsafe_split unsafe_split_with_sizes",
        OpKind.ARITHMETIC: _ARITHMETIC,
        OpKind.MOVE: _MOVES,
        OpKind.CAST: "_to_copy",
        OpKind.STEP: "sign sgn round floor ceil trunc",
        OpKind.COMPARISON: "gt ge lt le eq ne bucketize searchsorted",
        OpKind.SELECTION: "topk sort argmax argmin max min kthvalue median",
        OpKind.DROPOUT: "native_dropout",
        OpKind.ATTENTION: f"{_ATTENTION} {_EFFICIENT_ATTENTION}",
        OpKind.RNN_BACKWARD: "_cudnn_rnn_backward",
        OpKind.BATCH_NORM: "native_batch_norm cudnn_batch_norm _native_batch_norm_legit",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True, slots=True)
class OpFacts:
    """What the audit needs to know of one overload. It is worked out once, not at each call."""

    name: str
    """Without the underscore of an in-place op."""
    kind: OpKind
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    """The arguments that it may write to."""
    is_view: bool
    is_collective: bool
    is_special: bool
    """False for most ops: they write nothing, and their shadow is the same op on shadows."""
    can_round: bool
    """False if its results are values of its inputs."""

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments by name. Those left at their defaults may be missing."""
        return dict(zip(self.arguments, args, strict=False)) | kwargs


@functools.cache
def facts_of(func: Any) -> OpFacts:
    schema, name = func._schema, func.overloadpacket.__name__.removesuffix("_")
    arguments = tuple(each.name for each in schema.arguments)
    written = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    is_collective = "c10d" in func.namespace
    if is_collective:
        written = arguments  # the schemas do not say
    kind = _kind(func, name, arguments, written)
    runs_again = kind in (OpKind.ARITHMETIC, OpKind.MOVE)
    return OpFacts(
        name,
        kind,
        arguments,
        written,
        is_view=kind is OpKind.VIEW,
        is_collective=is_collective,
        is_special=not runs_again or bool(written) or name in TESTS_FOR_OVERFLOW,
        can_round=kind not in (OpKind.MOVE, OpKind.SELECTION),
    )


def _kind(func: Any, name: str, arguments: tuple[str, ...], written: tuple[str, ...]) -> OpKind:
    if func.namespace != "aten":
        return OpKind.OPAQUE
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return OpKind.VIEW
    pure = torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags
    kind = _KINDS.get(name, OpKind.ARITHMETIC if pure else OpKind.OPAQUE)
    if kind is OpKind.BATCH_NORM:
        return kind if "running_mean" in arguments and "out" not in arguments else OpKind.OPAQUE
    if written:
        in_place = written == ("self",) and kind in (OpKind.ARITHMETIC, OpKind.MOVE)
        return OpKind.ARITHMETIC if in_place else OpKind.OPAQUE
    if kind is OpKind.SELECTION and "dim" not in arguments:
        return OpKind.ARITHMETIC  # max() of a whole tensor returns no indices
    return kind
