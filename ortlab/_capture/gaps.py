"""What is known of the Python that runs between a wrapper's traces."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Gaps:
    """A gap is Python that runs outside every trace, as at a graph break. A wrapper's tracer keeps one of these.

    The operators in gaps are found by watching each call, which is slow. So a model without gaps is not watched.
    """

    exist: bool = False  # whether any Python runs outside the traces
    need_watching: bool = True  # also before a call has shown that there are none
    reasons: dict[int, str] = field(default_factory=dict)  # by id of running code: why its operators stay in PyTorch
