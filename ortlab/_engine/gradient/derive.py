"""The seam between the engine and its two sources of gradients."""

from collections.abc import Collection

from ortlab._engine.lower.gelu_pattern import written_gelus
from ortlab._engine.lower.lowering import lower
from ortlab._ir.fragment import Fragment
from ortlab._ir.regime import Regime

from .joint import Derived, Joint
from .optimize import optimize
from .portable import portable_copy
from .storage import narrow_outputs, stashed_in_half


def derive(fragment: Fragment, wanted: Collection[int], source: str, regime: Regime) -> Joint:
    """The optimized graph of a fragment, with the gradients of the `wanted` inputs."""
    lowered = lower(fragment, wanted, regime)
    g = lowered.builder
    if not wanted:
        derived = Derived(g.graph.snapshot(), [], set())
    elif source == "ort":
        from . import ort_builder

        derived = ort_builder.differentiate(fragment, lowered, wanted)
    else:
        from . import formulas

        derived = formulas.differentiate(fragment, lowered, wanted)
    forward = [fragment.metas[-1].dtype, *[None] * (len(derived.exported.outputs) - 1)]
    narrow_outputs(g, derived.exported, forward)
    narrow_outputs(g, g.graph, forward + [fragment.inputs[at].dtype for at in derived.receivers])
    g.graph.prune()
    derived.exported.prune()
    portable = bool(wanted) and source == "torch"  # on the training build too, so that it is one graph everywhere
    unoptimized = portable_copy(g) if portable else g.graph.snapshot()
    aliases = optimize(g, portable, regime.for_file)
    slots = [aliases.get(name, name) for name in lowered.slots]
    return Joint(
        builder=g,
        exported=derived.exported,
        derived=unoptimized,
        graph=g.graph,
        receivers=derived.receivers,
        differentiable=derived.differentiable,
        updated=lowered.updated,
        slots=slots,
        aliases=aliases,
        half=stashed_in_half(g.graph, fragment, slots),
        written_gelus={slots[index] for index in written_gelus(fragment)},
    )
