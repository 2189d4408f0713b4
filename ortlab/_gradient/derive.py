"""The seam between the engine and its two sources of gradients."""

from collections.abc import Collection

from .._ir.fragment import Fragment
from .._lower.lowering import lower
from .joint import Derived, Joint
from .optimize import optimize
from .portable import portable_copy


def derive(fragment: Fragment, wanted: Collection[int], source: str) -> Joint:
    """The optimized graph of a fragment, with the gradients of the `wanted` inputs."""
    if not wanted:
        lowered = lower(fragment)
        derived = Derived(lowered, lowered.builder.graph.snapshot(), [], set())
    elif source == "ort":
        from . import ort_source

        derived = ort_source.differentiate(fragment, wanted)
    else:
        from . import torch_source

        derived = torch_source.differentiate(fragment, wanted)
    g = derived.lowered.builder
    g.graph.prune()
    derived.exported.prune()
    portable = bool(wanted) and source == "torch"  # on the training build too, so that it is one graph everywhere
    unoptimized = portable_copy(g) if portable else g.graph.snapshot()
    aliases = optimize(g, portable)
    slots = [aliases.get(name, name) for name in derived.lowered.slots]
    updated = derived.lowered.updated
    return Joint(
        derived.exported, unoptimized, g.graph, derived.receivers, derived.differentiable, updated, slots, aliases
    )
