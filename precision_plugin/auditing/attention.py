"""Fused attention in fp32, for kernels that have no fp32 version or draw their own dropout.

It works on a block of queries at a time, so the whole score matrix is never built. Each block
reads all the keys and values of its heads. So a longer sequence gets fewer heads in a block, and
never fewer queries, or the memory traffic would grow with the cube of the length.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

Read = Callable[[Tensor], Tensor]
Block = tuple[slice, slice, slice]
"""Some samples, some heads, and some positions of those."""

_SCORES_AT_ONCE = 2**24
_QUERIES_AT_ONCE = 512

_CAUSAL_FROM_LOWER_RIGHT = frozenset(
    {"_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward"}
)
"""To these, `is_causal` lines the last query up with the last key. To the rest, the first ones."""
_POSITIONS_BEFORE_HEADS = frozenset(
    {"_efficient_attention_forward", "_efficient_attention_backward"}
)
"""`causal_lower_right` calls these where it cannot have flash attention."""
_UPPER_LEFT, _LOWER_RIGHT = 1, 2
"""The values of their `custom_mask_type`."""
_RAGGED_OR_WINDOWED = ("cu_seqlens_q", "seqlen_k", "window_size")


def shadow_attention(
    named: dict[str, Any], results: tuple[Any, ...], read: Read, kernel: str = ""
) -> list[Tensor | None]:
    """Return the shadow of the output, or for a backward op those of the three gradients.

    The kernel's dropout mask cannot be repeated. With dropout, the shadow is the real result plus
    the difference that the shadow's inputs make without it.
    """
    if any(named.get(name) is not None for name in _RAGGED_OR_WINDOWED):
        return []
    exact = _attend(kernel, named, read)
    if not named.get("dropout_p"):
        return [*exact]
    rounded = _attend(kernel, named, Tensor.float)
    return [
        None if real is None else real + (with_shadows - without)
        for real, with_shadows, without in zip(results, exact, rounded, strict=False)
    ]


def _attend(kernel: str, named: dict[str, Any], read: Read) -> list[Tensor]:
    def heads_first(tensor: Tensor) -> Tensor:
        """It is its own inverse."""
        return tensor.transpose(1, 2) if kernel in _POSITIONS_BEFORE_HEADS else tensor

    query, key, value = (heads_first(read(named[name])) for name in ("query", "key", "value"))
    mask = named.get("attn_mask", named.get("attn_bias", named.get("bias")))
    upstream = named.get("grad_out", named.get("grad_out_"))
    scale = named.get("scale")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    groups = query.shape[1] // key.shape[1]
    if groups > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    diagonal = _diagonal(kernel, named, key.shape[2] - query.shape[2])
    blocks = _weights(query, key, mask, scale, diagonal, read)
    if upstream is None:
        output = query.new_empty((*query.shape[:3], value.shape[3]))
        for rows, columns, weights in blocks:
            output[rows] = weights @ value[columns]
        return [heads_first(output)]

    upstream = heads_first(read(upstream))
    for_query, for_key, for_value = map(torch.zeros_like, (query, key, value))
    for rows, columns, weights in blocks:
        for_value[columns].add_(weights.mT @ upstream[rows])
        for_weights = upstream[rows] @ value[columns].mT
        for_scores = torch._softmax_backward_data(for_weights, weights, -1, weights.dtype)
        for_query[rows] = for_scores @ key[columns] * scale
        for_key[columns].add_(for_scores.mT @ query[rows], alpha=scale)
    for_key, for_value = (each.unflatten(1, (-1, groups)).sum(2) for each in (for_key, for_value))
    return [heads_first(each) for each in (for_query, for_key, for_value)]


def _diagonal(kernel: str, named: dict[str, Any], extra_keys: int) -> int | None:
    """Under a causal mask, query `i` sees the keys up to `i + diagonal`. None if there is none."""
    if named.get("is_causal"):
        return extra_keys if kernel in _CAUSAL_FROM_LOWER_RIGHT else 0
    return {_UPPER_LEFT: 0, _LOWER_RIGHT: extra_keys}.get(named.get("custom_mask_type", 0))


def _weights(
    query: Tensor, key: Tensor, mask: Tensor | None, scale: float, diagonal: int | None, read: Read
) -> Iterator[tuple[Block, Block, Tensor]]:
    """Yield each block of queries, the keys that it may see, and its attention weights."""
    keys = key.shape[2]
    positions = torch.arange(max(query.shape[2], keys), device=query.device)
    for rows in _blocks(query, keys):
        samples, heads, span = rows
        seen = keys if diagonal is None else min(max(span.stop + diagonal, 1), keys)
        columns = samples, heads, slice(seen)
        scores = query[rows] * scale @ key[columns].mT
        if mask is not None:
            scores += read(mask.expand(*query.shape[:3], keys)[rows][..., :seen])
        if diagonal is not None:
            later = slice(max(span.start + diagonal, 0), seen)  # all of the block sees the others
            hidden = positions[later] > positions[span, None] + diagonal
            scores[..., later].masked_fill_(hidden, -math.inf)
        # Only these can hide every key from a query, and its weights are then zeros.
        may_see_none = mask is not None or (diagonal or 0) < 0
        softmax = torch.ops.aten._safe_softmax if may_see_none else torch.softmax
        yield rows, columns, softmax(scores, -1)


def _blocks(query: Tensor, keys: int) -> Iterator[Block]:
    samples, heads, queries, _ = query.shape
    queries_each = max(min(queries, _QUERIES_AT_ONCE), 1)
    heads_each = max(_SCORES_AT_ONCE // max(queries_each * keys, 1), 1)
    samples_each = max(heads_each // heads, 1)
    return product(
        _spans(samples, samples_each), _spans(heads, heads_each), _spans(queries, queries_each)
    )


def _spans(count: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
