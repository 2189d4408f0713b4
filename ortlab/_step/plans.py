"""What recompute can save on one step."""

from collections.abc import Mapping
from dataclasses import dataclass

Spec = str | tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Plan:
    """Equal subgraphs that can rebuild a stashed value in backward."""

    name: str  # "BiasGelu+"; a valid entry of a spec
    count: int
    saved_bytes: int  # with this plan alone, for the last batch
    enabled: bool
    modules: tuple[str, ...]
    formula: str  # saved bytes in terms of batch and length
    extra_seconds: float  # estimated
    compromise: bool = False  # keeps a smaller value in place of the one it frees


@dataclass(frozen=True, slots=True)
class CurvePoint:
    stash_bytes: int
    extra_seconds: float  # estimated
    spec: Spec  # gives this point when passed to set_recompute


@dataclass(frozen=True, slots=True)
class StashSummary:
    spec: Spec
    stash_bytes: int  # predicted under the spec
    stash_bytes_off: int
    extra_seconds: float  # estimated
    holders: Mapping[str, int]  # module path -> bytes of stash under the spec
    out_of_reach_bytes: int  # saved by PythonOps; no plan frees it
