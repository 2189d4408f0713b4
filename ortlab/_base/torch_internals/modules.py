"""The private parts of nn.Module's call path, and the torch functions at which capture steps in."""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
import torch.utils.weak
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch.utils._pytree import tree_map_only as tree_map_only

from ortlab._base.folders import TORCH_FOLDER

MODULE_CALL = nn.Module._call_impl.__code__
_MODULE_FILE = MODULE_CALL.co_filename
_LAYERS_FOLDER = str(Path(_MODULE_FILE).parent)
_TRANSFORMS = "_functorch/apis.py", "_functorch/eager_transforms.py", "_functorch/vmap.py", "_higher_order_ops"
_OPAQUE_PATHS = tuple(str(Path(TORCH_FOLDER, name)) for name in _TRANSFORMS)
_MACHINERY_PATHS = str(Path(TORCH_FOLDER, "_dynamo")), weakref.__file__, torch.utils.weak.__file__

DYNAMO_DISABLED_CALL: CodeType = torch._disable_dynamo(lambda: None).__code__  # around all that torch hides
RUN_BACKWARD: CodeType = torch.autograd.graph._engine_run_backward.__code__
RECURRENT_CODES = [kind.forward.__code__ for kind in (nn.RNN, nn.LSTM, nn.GRU)]
BOUNDARY_CODES = [*RECURRENT_CODES, DYNAMO_DISABLED_CALL, RUN_BACKWARD]
CALL_OVERRIDE = "_compiled_call_impl"  # in a module's __dict__, runs in place of its hooks and forward

REPLICATE = "_replicate_for_data_parallel"  # the method by which nn.DataParallel copies a module


def call_past_override(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def overridden_module() -> nn.Module:
    """For an override: the module that is being called. DataParallel's replicas all have the original's override."""
    return sys._getframe(2).f_locals["self"]


def copies_call_override(module: nn.Module) -> bool:
    """Whether a copy or a pickle of it may have its override, which nn.Module itself leaves out."""
    return type(module).__getstate__ is not nn.Module.__getstate__ or hasattr(type(module), "__deepcopy__")


def hides_checkpoint(disabled_call: Any) -> bool:
    hidden = disabled_call.__closure__[DYNAMO_DISABLED_CALL.co_freevars.index("fn")].cell_contents
    return getattr(hidden, "__module__", "") == "torch.utils.checkpoint" and hidden.__name__ == "checkpoint"


def is_module_plumbing(code: CodeType) -> bool:
    return code.co_filename == _MODULE_FILE


def is_opaque(code: CodeType) -> bool:
    """A backward pass, a transform or a higher-order operator: nothing that it calls may be traced."""
    return code is RUN_BACKWARD or code.co_filename.startswith(_OPAQUE_PATHS)


def is_layer_code(code: CodeType) -> bool:
    """A forward of torch.nn, or a function of torch.nn.functional."""
    if code.co_filename == nn.functional.__file__:
        return not code.co_name.startswith(("_", "<"))
    if not code.co_filename.startswith(_LAYERS_FOLDER) or is_module_plumbing(code):
        return False
    return code.co_name.endswith(("forward", "_block")) or code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)


def has_its_modules(model: nn.Module) -> bool:
    """A model that is being unpickled has none yet."""
    return "_modules" in vars(model)


def all_modules(model: nn.Module) -> list[nn.Module]:
    """A model may use the name `modules` for something else."""
    return list(nn.Module.modules(model))


def has_lazy_weights(model: nn.Module) -> bool:
    """Whether a lazy layer has yet to create its weights, which it does in its first call."""
    return any(map(nn.parameter.is_lazy, (*nn.Module.parameters(model), *nn.Module.buffers(model))))


def layer_forwards(model: nn.Module) -> set[CodeType]:
    forwards = (inspect.getattr_static(kind, "forward") for kind in set(map(type, all_modules(model))))
    return {each.__code__ for each in forwards if inspect.isfunction(each) and is_layer_code(each.__code__)}


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame and its callers. `traceback.walk_stack` would also work out the line of each."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def running_module(frame: FrameType | None) -> nn.Module | None:
    """The innermost module that is being called, as seen from `frame`."""
    return next((each.f_locals["self"] for each in outwards(frame) if each.f_code is MODULE_CALL), None)


def running_modules(frame: FrameType | None) -> list[nn.Module]:
    """All that are being called, innermost first."""
    return [each.f_locals["self"] for each in outwards(frame) if each.f_code is MODULE_CALL]


def is_guard(frame: FrameType | None) -> bool:
    """Whether the frame is one of Dynamo's checks that a trace still fits."""
    return frame is not None and frame.f_code.co_filename == "<string>" and frame.f_code.co_varnames[:1] == ("L",)


def is_machinery(code: CodeType) -> bool:
    """Dynamo's own code, or a finalizer, whose errors Python drops."""
    return code.co_filename.startswith(_MACHINERY_PATHS) or code.co_name == "__del__"


def caller_frame() -> FrameType:
    return sys._getframe(2)


def is_compiled(module: nn.Module) -> bool:
    return isinstance(module, OptimizedModule)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def has_gradient_hooks(weight: torch.Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)
