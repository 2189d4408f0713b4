"""What recompute can save on one step."""

from collections.abc import Mapping
from dataclasses import dataclass

from .blocks import fold_own_numbers
from .units import first_few

Spec = str | tuple[str, ...]  # a recompute spec as it is written
# What PyTorch's own checkpointing is put around: module path -> whether the results of products stay stashed.
Checkpoints = Mapping[str, bool]


@dataclass(frozen=True, slots=True)
class Plan:
    """Equal subgraphs that can rebuild a stashed value in backward or, in PyTorch, checkpoints around equal modules."""

    name: str  # "BiasGelu+"; a valid entry of a spec
    count: int
    saved_bytes: int  # with this plan alone, for the last batch
    enabled: bool
    modules: tuple[str, ...]
    formula: str  # saved bytes in terms of batch and length; "" in PyTorch
    extra_seconds: float  # estimated
    compromise: bool = False  # keeps a smaller value in place of the one it frees
    operators: tuple[str, ...] = ()  # what it rebuilds, as PyTorch names it: "GroupNorm", "SiLU"

    @property
    def place(self) -> str:
        """Its modules, with numbered siblings folded."""
        return first_few([each or "(model)" for each in dict.fromkeys(fold_own_numbers(self.modules).values())], 2)

    @property
    def what(self) -> str:
        return first_few(self.operators, 4)

    @property
    def title(self) -> str:
        return f"{self.place}: {self.what}"


@dataclass(frozen=True, slots=True)
class CurvePoint:
    """The cheapest selection for one size of stash."""

    stash_bytes: int
    extra_seconds: float  # estimated
    spec: Spec  # gives this point when passed to set_recompute


@dataclass(frozen=True, slots=True)
class StashSummary:
    """What one spec makes of a step's stash."""

    spec: Spec
    stash_bytes: int  # predicted under the spec
    stash_bytes_off: int
    extra_seconds: float  # estimated
    holders: Mapping[str, int]  # module path -> bytes of stash under the spec
    out_of_reach_bytes: int  # saved by PythonOps and by operators between the regions; no plan frees it
    in_pytorch: bool = False  # the model stays there, so the spec is carried out by its checkpointing
