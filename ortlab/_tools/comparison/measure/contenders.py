"""The ways to run one model. All of them share its weights, so the user's optimizer and hooks keep working."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ortlab._base.attributes import replaced
from ortlab._capture.state import state_of
from ortlab._capture.wrapping import wrap
from ortlab._engine.options import check_options
from ortlab._engine.recompute.modules import callable_modules, repeated_blocks
from ortlab._engine.recompute.spec import parse_spec
from ortlab._tools.comparison.findings import Entry

from .bench import Engaged

PEERS = ("checkpoint", "compile")


@dataclass(frozen=True)
class Contender:
    """One way to run the model, with the entry that its results go into."""

    entry: Entry
    engaged: Engaged
    exact_random: bool = True  # draws the random numbers that PyTorch would

    def __str__(self) -> str:
        return self.entry.name


def line_up(model: torch.nn.Module, settings: Sequence[Mapping[str, Any]], peers: Sequence[str]) -> list[Contender]:
    """Plain PyTorch comes first. The wrappers are new, so the user's own keeps its caches, log and choices."""
    contenders = [Contender(Entry("PyTorch", "pytorch"), lambda: nullcontext(model))]
    wrappers: dict[str, Callable[[], torch.nn.Module]] = {}
    for options in {spell(each): dict(each) for each in map(without_defaults, settings)}.values():
        traced = {name: value for name, value in options.items() if name != "recompute"}
        entry = Entry(f"ortlab {spell(options)}".strip(), "ortlab", options, reused_trace=spell(traced) in wrappers)
        wrapper = wrappers.setdefault(spell(traced), cache(partial(wrap, model, **traced)))
        engaged = partial(recomputing, wrapper, options.get("recompute", "off"))
        contenders.append(Contender(entry, engaged, exact_random=not options.get("fast")))
    if "checkpoint" in peers:
        contenders.append(Contender(Entry("checkpoint", "checkpoint"), partial(_checkpointed, model)))
    if "compile" in peers:
        compiled: Callable[[], Any] = cache(partial(torch.compile, model, isolate_recompiles=True))
        contenders.append(Contender(Entry("torch.compile", "compile"), lambda: nullcontext(compiled()), False))
    return contenders


def without_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    defaults = asdict(check_options())
    return {name: options[name] for name in defaults if options.get(name) not in (None, defaults[name])}


def spell(options: Mapping[str, Any]) -> str:
    words = {name: ",".join(value) if isinstance(value, tuple) else value for name, value in options.items()}
    return " ".join(name if value is True else f"{name}={value}" for name, value in words.items())


@contextmanager
def recomputing(wrapper: Callable[[], torch.nn.Module], spec: Any) -> Iterator[torch.nn.Module]:
    engine = state_of(wrapper()).engine
    if engine.options.recompute != (spec := parse_spec(spec)):
        engine.set_recompute(spec)
    yield wrapper()


@contextmanager
def _checkpointed(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if not (blocks := repeated_blocks(callable_modules(model))):
        raise ValueError(f"{type(model).__name__} has no repeated blocks to checkpoint")
    with ExitStack() as stack:
        for block in map(model.get_submodule, blocks):
            forward = partial(checkpoint, block.forward, use_reentrant=False)
            stack.enter_context(replaced(block, "forward", forward))
        try:
            yield model
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # the plain step has worked, so the second run is the difference
            cause = "its blocks run twice, which breaks any that adds to a key-value cache (pass use_cache=False)"
            raise RuntimeError(f"{cause}: {error}") from error
