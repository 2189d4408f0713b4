"""Leaves out the attention masks that transformers writes only because it is being traced.

Untraced, it passes no mask where one would be plainly causal or hide nothing. On a GPU that picks another kernel,
which is quicker and draws other dropout masks. A call finds out at its start which of the two holds.
"""

from dataclasses import replace
from typing import Any

import sympy
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ortlab._base.nested import leaves, substitute
from ortlab._engine.partition.ops import Kind, Op, Trace, Value

_WIDEST_SHARED_HEAD = 256  # beyond which transformers repeats keys and values even without a mask


def mark_if_needed(is_needed: Tensor, is_causal: bool, mask: Tensor) -> None:
    """A marker. Without a mask, a single query sees every key even in a causal model."""
    queries, keys = mask.shape[-2:]
    plain = mask.new_ones(queries, keys)
    is_needed |= (mask != (plain.tril() if is_causal and queries > 1 else plain)).any()


def _if_needed(mask: Tensor, is_needed: int) -> Tensor | None:
    return mask if is_needed else None


def _attention(
    query: Tensor, key: Tensor, value: Tensor, is_needed: int, if_not: dict[str, bool], **options: Any
) -> Tensor:
    if not is_needed:
        options |= if_not | {"attn_mask": None, "is_causal": if_not["is_causal"] and query.shape[2] > 1}
    elif "enable_gqa" in if_not:
        groups = query.shape[1] // key.shape[1]
        key, value = (each[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for each in (key, value))
    return scaled_dot_product_attention(query, key, value, **options)


def _before_repeat(heads: Value, makers: dict[Value, Op]) -> Value:
    """Beside a mask, transformers repeats the keys and values that several heads share."""
    while (op := makers.get(heads)) and "integrations/sdpa_attention.py" in op.origin.source:
        heads = op.operands[0]
    return heads


def leave_out_unless_needed(trace: Trace, mask: Value, is_causal: bool, is_needed: sympy.Symbol) -> None:
    """`is_needed` is given to each call among its sizes."""
    makers = trace.makers()
    for at, op in enumerate(trace.ops):
        is_given_mask = op.kwargs and op.kwargs.get("attn_mask") is mask
        if op.target is scaled_dot_product_attention and len(op.args) == 3 and is_given_mask:
            query, *heads = op.args
            shared = [_before_repeat(each, makers) for each in heads]
            if_not = {"is_causal": is_causal}
            if shared != heads and shared[0].shape[-1] == shared[1].shape[-1] in range(_WIDEST_SHARED_HEAD + 1):
                heads = shared
                if_not["enable_gqa"] = True
            trace.ops[at] = replace(op, target=_attention, args=(query, *heads, is_needed, if_not))
    is_read = any(mask in op.operands and op.target is not _attention for op in trace.ops)
    if mask in leaves(trace.outputs, Value) and not is_read:  # for the next graph, such as a checkpointed block's
        passed_on = Value(None, mask.storages)
        maker = makers[mask]
        trace.ops.append(Op(Kind.GLUE, "mask", _if_needed, (mask, is_needed), {}, passed_on, maker.origin, maker.epoch))
        trace.outputs = substitute(trace.outputs, Value, lambda each: passed_on if each is mask else each)
