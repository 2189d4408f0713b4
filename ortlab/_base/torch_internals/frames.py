"""Dynamo's hook into Python's frame evaluation: the frame callback, its answers, and its per-code cache."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame
from torch._dynamo import eval_frame as contexts
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.guards import DeletedGuardManagerWrapper, GuardManagerWrapper
from torch._dynamo.types import ConvertFrameReturn, DynamoFrameType, FrameAction, FrameExecStrategy, GuardedCode
from torch._guards import CompileId

from . import older_torch

Frame = DynamoFrameType
Verdict = ConvertFrameReturn
Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# The callback is set for a thread, and the cache for the process. A cache holds one wrapper's traces.
set_callback: Callable[[Any], Any] = eval_frame.set_eval_frame
get_callback: Callable[[], Any] = eval_frame.get_eval_frame_callback
prefer_latest_trace: Callable[[bool], object] = eval_frame._set_lru_cache  # type: ignore[attr-defined]
if not older_torch.BEFORE_2_13:
    FrameCallback: Callable[..., Any] = functools.partial  # a trace serves only the callback that made it
    get_cache: Callable[[], int] = eval_frame.get_eval_frame_isolate_recompiles_id
    set_cache: Callable[[int], object] = eval_frame.set_eval_frame_isolate_recompiles_id
    cache_numbers = contexts._next_isolate_recompiles_id
    entries_in_cache: Callable[[CodeType, int], list[Any]] = eval_frame._get_cache_entries_for_region
else:
    FrameCallback = older_torch.FrameCallback
    get_cache, set_cache = older_torch.get_cache, older_torch.set_cache
    cache_numbers = older_torch.cache_numbers
    entries_in_cache = older_torch.entries_in_cache

_DEFAULT, _SKIP, _RUN_ONLY = FrameAction.DEFAULT, FrameAction.SKIP, FrameAction.RUN_ONLY
SKIP_ONCE = Verdict(FrameExecStrategy(_SKIP, _DEFAULT), apply_to_code=False)
SKIP_ONCE_WITH_CALLEES = Verdict(FrameExecStrategy(_SKIP, _SKIP), apply_to_code=False)
SKIP = Verdict(FrameExecStrategy(_SKIP, _DEFAULT))
SKIP_WITH_CALLEES = Verdict(FrameExecStrategy(_SKIP, _SKIP))
TRACE_NO_MORE = Verdict(FrameExecStrategy(_RUN_ONLY, _DEFAULT))  # earlier traces still serve

EMPTY_CACHE = next(cache_numbers)  # stays empty, so no guard is checked in it

_DEAD_ENTRIES_TOLERATED = 64
_with_dead_entries: list[CodeType] = []


def untraced(function: _Function) -> _Function:
    """Keeps every frame callback away from the function, but not from what it calls."""
    eval_frame.set_code_exec_strategy(function.__code__, SKIP.frame_exec_strategy)
    return function


def untraced_with_callees(function: _Function) -> _Function:
    eval_frame.set_code_exec_strategy(function.__code__, SKIP_WITH_CALLEES.frame_exec_strategy)
    return function


def reopen(code: CodeType) -> None:
    """torch.compile hides code that it skips from every cache. It decides again when it next meets the code."""
    eval_frame.set_code_exec_strategy(code, FrameExecStrategy(_DEFAULT, _DEFAULT))


def stub_for(frame: Frame, handler: Handler) -> CodeType:
    """Code that can take the frame's place, and calls `handler(function, args, kwargs)` with nothing traced."""
    code = frame.f_code
    module_globals = frame.f_globals
    twin = code.replace()  # calling the original would come back here

    @untraced_with_callees
    def handle(closure: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return handler(FunctionType(twin, module_globals, closure=closure.__closure__), args, kwargs)

    stub = _inner_code(_inner_code(compile(_stub_source(code), "<ortlab>", "exec")))
    constants = tuple(handle if constant == "<handle>" else constant for constant in stub.co_consts)
    return stub.replace(co_consts=constants, co_name=code.co_name)


def _stub_source(code: CodeType) -> str:
    """The interpreter copies the old frame's slots into the new one, so parameters, cells and closure must line up."""
    names, varargs, varkw = inspect.getargs(code)
    names = [name.replace(".", "implicit") for name in names]  # a comprehension's argument is ".0"
    positional, keywords = names[: code.co_argcount], names[code.co_argcount :]
    positional += [f"*{varargs}"] if varargs else []
    more = [f"**{varkw}"] if varkw else []
    parameters = positional + (["*"] if keywords and not varargs else []) + keywords + more
    kwargs = [f"{name!r}: {name}" for name in keywords] + more
    cells = [name for name in code.co_cellvars if name not in code.co_varnames]
    return f"""
def outer({", ".join(code.co_freevars)}):
    def stub({", ".join(parameters)}):
        _handle = "<handle>"
        return _handle(lambda: [{", ".join(code.co_freevars)}], (*[{", ".join(positional)}],), {{{", ".join(kwargs)}}})
        {" = ".join([*cells, "_unused"])} = lambda: [{", ".join(code.co_cellvars)}]
"""


def run_instead(replacement: CodeType) -> Verdict:
    """From now on, in the current cache, `replacement` runs for the frame wherever no earlier trace fits."""
    always: Any = GuardManagerWrapper()
    guarded = GuardedCode(replacement, always, CompileId(frame_id=0, frame_compile_id=0))
    return Verdict(FrameExecStrategy(_DEFAULT, _DEFAULT), guarded_code=guarded)


def _inner_code(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def cache_entries(code: CodeType, cache: int) -> list[Any]:
    return [entry for entry in entries_in_cache(code, cache) if _is_live(entry)]


def release_cache(cache: int, codes: list[CodeType]) -> None:
    """Entries hang on code objects that outlive the wrapper, such as `nn.Linear.forward`."""
    for code in codes:
        for entry in cache_entries(code, cache):
            discard(entry)
    _with_dead_entries.extend(codes)


def discard(entry: Any) -> None:
    entry.guard_manager.extra_state.invalidate(entry, DeletedGuardManagerWrapper("discarded by ortlab"))


def _is_live(entry: Any) -> bool:
    return not isinstance(entry.guard_manager, DeletedGuardManagerWrapper)


def new_cache() -> int:
    """It also drops dead entries, which count against the limits of torch.compile. A finalizer cannot do so safely."""
    with compile_lock:
        while _with_dead_entries:
            code = _with_dead_entries.pop()
            entries = eval_frame._debug_get_cache_entry_list(code)
            if len(entries) >= _DEAD_ENTRIES_TOLERATED and not any(map(_is_live, entries)):
                eval_frame.reset_code(code)
    return next(cache_numbers)
