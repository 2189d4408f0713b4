"""Records the operators of a traced call that run outside every graph."""

from types import FrameType
from typing import Any

from ortlab._base.nested import holds_nested_tensor
from ortlab._base.torch_internals import autograd, frames, modules
from ortlab._engine.call_log import CallLog, EagerOp
from ortlab._engine.fallback import Cause, Fallback
from ortlab._engine.op_log import Detail
from ortlab._engine.origins import ModulePaths

from .graph_breaks import Gaps
from .operators import OperatorLog
from .sources import user_line

_UNTRACED = "it runs in Python code that cannot be traced"


class LooseOps(OperatorLog):
    """Lists the operators that one traced call runs in its gaps. A call has one only if there may be gaps."""

    def __init__(self, call_log: CallLog, paths: ModulePaths, gaps: Gaps) -> None:
        super().__init__()
        self._call_log, self._paths, self._gaps = call_log, paths, gaps
        self._outer_pass = autograd.running_pass()

    def open(self) -> None:
        frames.oldest_first.hold(self, True)
        super().open()

    def close(self) -> None:
        super().close()
        frames.oldest_first.hold(self, False)

    def call_log_for(self, frame: FrameType) -> CallLog | None:
        """In a record, the operators of a backward pass within the call are reported by the pieces they belong to."""
        is_followed = self._call_log.detail is not Detail.NOTHING
        return None if is_followed and autograd.running_pass() != self._outer_pass else self._call_log

    def module_at(self, frame: FrameType) -> str:
        return self._paths.running(frame)

    def reason_at(self, name: str, frame: FrameType) -> str:
        reason = self._reason(frame)
        self.refuse_if_strict(name, reason, frame)
        return reason

    def refuse_if_strict(self, name: str, reason: str, frame: FrameType) -> None:
        if self._call_log.context.strict:
            module = self.module_at(frame) or type(self._paths.model).__name__
            complaint = f"{name} in {module} ({user_line(frame)}) would stay in PyTorch"
            Fallback(Cause.UNSUPPORTED, reason).permit(True, complaint)

    def add(self, event: EagerOp, call_log: CallLog, frame: FrameType, result: Any, first_node: int) -> None:
        super().add(event, call_log, frame, result, first_node)
        self._gaps.exist = True
        if holds_nested_tensor(result):
            frames.set_cache(frames.EMPTY_CACHE)  # for the rest of this call

    def _reason(self, frame: FrameType | None) -> str:
        if frames.get_cache() == frames.EMPTY_CACHE:
            return "nothing is traced once a call has made a nested tensor"
        reasons = self._gaps.reasons
        while frame is not None:
            if frame.f_code is modules.RUN_BACKWARD:
                return "it is part of a backward pass that the forward pass starts"
            if reason := reasons.get(id(frame.f_code)):
                return reason
            frame = frame.f_back
        return _UNTRACED
