"""A cache of traces for each wrapper, which Dynamo has from torch 2.13. The names are those of frames.py.

Before, a code object has one list of traces, and each serves only the backend that made it. So the current cache's
number is given out as the backend.
"""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
BEFORE_2_12 = _RELEASE < (2, 12)
BEFORE_2_13 = _RELEASE < (2, 13)

_NO_CACHE = -1
cache_numbers = itertools.count()


class FrameCallback:
    """Calls a function for each frame that has no trace. It lives as long as its wrapper.

    Dynamo would hold a lasting answer against every wrapper, and against the user's torch.compile. So it is given
    answers for one frame only, and the lasting ones are remembered here.
    """

    _torchdynamo_orig_backend = _NO_CACHE  # where Dynamo looks for a callback's backend

    def __init__(self, decide: Callable[..., ConvertFrameReturn]) -> None:
        self._decide = decide
        self._lasting: dict[tuple[int, int], tuple[CodeType, ConvertFrameReturn]] = {}

    def __call__(self, frame: Any, *rest: Any) -> ConvertFrameReturn:
        key = get_cache(), id(frame.f_code)
        if known := self._lasting.get(key):
            return known[1]
        verdict = self._decide(frame, *rest)
        if verdict.guarded_code:
            _hide_from_torch_compile(verdict.guarded_code.guard_manager)
            return replace(verdict, apply_to_code=False)
        if verdict.apply_to_code:
            skip = FrameExecStrategy(FrameAction.SKIP, verdict.frame_exec_strategy.recursive_action)
            verdict = ConvertFrameReturn(skip, apply_to_code=False)
            self._lasting[key] = frame.f_code, verdict  # which keeps the id from being used again
        return verdict


def get_cache() -> int:
    return FrameCallback._torchdynamo_orig_backend


def set_cache(cache: int) -> None:
    FrameCallback._torchdynamo_orig_backend = cache


def entries_in_cache(code: CodeType, cache: int) -> list[Any]:
    return [entry for entry in eval_frame._debug_get_cache_entry_list(code) if entry.backend == cache]


def _hide_from_torch_compile(guards: Any) -> None:
    """It would count the trace against its limit on recompiling, and past that limit run the trace of any backend."""
    mark = "<ortlab>"  # it counts a trace only if the frame's variable of this name holds that object
    guards.id_matched_objs[mark] = weakref.ref(FrameCallback)
    guards.root.add_lambda_guard(_is_ortlab_tracing, ["ortlab is tracing"], None)


def _is_ortlab_tracing(_variables: Any) -> bool:
    return get_cache() != _NO_CACHE
