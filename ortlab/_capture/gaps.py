"""What is known of the Python that runs between a wrapper's traces."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Gaps:
    """A wrapper's tracer keeps one."""

    exist: bool = False  # whether any Python runs outside the traces
    need_watching: bool = True  # also before a call has shown that there are none
    reasons: dict[int, str] = field(default_factory=dict)  # by id of running code: why its operators stay in PyTorch
