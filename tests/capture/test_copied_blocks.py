"""Equal blocks are traced once, and the others are given copies, unless they could differ."""

import pytest
import torch
from torch import nn

from ortlab._base.torch_internals.stamping.stencil import Stencil
from ortlab._capture import shelf
from ortlab._capture.state import state_of
from tests.parity.harness import Twins, rows

from .helpers import modules_in_ort, reasons
from .stacks import SHARED, Block, Stack


@pytest.fixture(autouse=True)
def _empty_shelf():
    shelf._shelf.clear()


@pytest.fixture
def stamped(monkeypatch):
    """The blocks whose calls were copied rather than traced."""
    blocks, stamp = [], Stencil.stamp

    def watched(self, tx, arguments, *args):
        result = stamp(self, tx, arguments, *args)
        if result is not None:
            blocks.extend(each.value.index for each in arguments.modules if isinstance(each.value, Block))
        return result

    monkeypatch.setattr(Stencil, "stamp", watched)
    return blocks


def test_equal_blocks_are_traced_once_into_one_graph(stamped):
    twins = Twins(Stack(), strict=True)
    for count in 4, 5, 6:
        twins.step(rows(count))
    assert stamped == [1, 2, 3] * 2  # once more, for a symbolic size
    assert len(state_of(twins.wrapped).engine.last.events) == 1
    assert {f"blocks.{index}.linear" for index in range(4)} <= modules_in_ort(twins.wrapped)


def doubled(module, args, output):
    return 2 * output


DIFFERENCES = {
    "number": lambda block: setattr(block, "scale", 2.0),
    "mode": lambda block: block.drop.eval(),
    "hook": lambda block: block.linear.register_forward_hook(doubled),
    "frozen": lambda block: block.linear.requires_grad_(False),
    "layer": lambda block: block.add_module("norm", nn.Tanh()),
    "no bias": lambda block: setattr(block.linear, "bias", None),
    "forward": lambda block: setattr(block.norm, "forward", torch.sin),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_copied_block_changes(name, stamped):
    """The first trace must notice, and the second must not copy that block."""
    twins = Twins(Stack())
    twins.step(rows())
    twins.edit(lambda model: DIFFERENCES[name](model.blocks[2]))
    stamped.clear()
    twins.step(rows())
    assert len(reasons(twins.wrapped)) == 2
    assert 3 in stamped


def with_first_block_known():
    model = Stack(lambda self, h, memory: h * self.family[0].blocks[0].norm.weight)
    for block in model.blocks:
        block.family = [model]
    for index, block in enumerate(model.blocks):
        nn.init.constant_(block.norm.weight, 1 + index / 4)
    return model


def with_tied_weights():
    model = Stack()
    model.blocks[0].norm.bias = model.blocks[0].norm.weight
    model.blocks[2].linear = model.blocks[1].linear
    return model


def remembers(self, h, memory):
    memory.append(h)
    return sum(memory) / len(memory)


def counts(self, h, memory):
    SHARED.scale += 1
    return h / SHARED.scale


def restores(self, h, memory):
    before, SHARED.scale = SHARED.scale, 3.0
    h = h / SHARED.scale
    SHARED.scale = before
    return h * SHARED.scale


def rescales(self, index):
    SHARED.scale = 1.0 + index // 2


ENTANGLED = {
    "reads its index": lambda: Stack(lambda self, h, memory: h / (1 + self.index)),
    "fills a cache": lambda: Stack(remembers, memory=lambda: []),
    "counts": lambda: Stack(counts, lambda self, index: None if index else setattr(SHARED, "scale", 1.0)),
    "restores": lambda: Stack(restores, rescales),
    "shared setting changes": lambda: Stack(lambda self, h, memory: h * SHARED.scale, rescales),
    "own setting changes": lambda: Stack(between=lambda self, index: setattr(self.blocks[index], "scale", index / 4)),
    "tied weights": with_tied_weights,
    "reads the first block": with_first_block_known,
}


@pytest.mark.parametrize("name", ENTANGLED)
def test_blocks_that_depend_on_more_than_their_arguments(name):
    twins = Twins(ENTANGLED[name]())
    twins.step(rows())


class Cache:
    """Like the KV cache of transformers. `store` does the work, so that a test can change it."""

    def __init__(self, store):
        self.entries, self.store = {}, store

    def update(self, h, index, options=None):
        return self.store(self, h, index, options)

    def count(self):
        return len(self.entries)


def appends(cache, h, index, options):
    cache.entries[index] = h.tanh() / (index + 2)
    return cache.entries[index] + sum(cache.entries.values()) / 8


class Cached(Stack):
    def __init__(self, extra=lambda self, h, cache: cache.update(h, self.index).tanh(), store=appends):
        super().__init__(extra)
        self.store = store

    def forward(self, x):
        h, cache = self.bottom(x), Cache(self.store)
        for block in self.blocks:
            h = block(h, cache)
        return h + sum(each for each in cache.entries.values() if torch.is_tensor(each))


def passes_options(self, h, cache):
    return cache.update(h.sin(), index=self.index, options={"gate": h.sigmoid(), "sizes": (2, 3)}) * h


def gates(cache, h, index, options):
    return appends(cache, h * options["gate"] * options["sizes"][1], index, None)


@pytest.mark.parametrize("arguments", [(), (passes_options, gates)])
def test_blocks_that_fill_a_cache_are_copied(arguments, stamped):
    twins = Twins(Cached(*arguments), strict=True)
    for count in 4, 5, 6:
        twins.step(rows(count))
    assert stamped == [1, 2, 3] * 2
    assert len(state_of(twins.wrapped).engine.last.events) == 1
    twins.edit(lambda model: setattr(model.blocks[2], "index", 7))
    twins.step(rows())
    assert len(reasons(twins.wrapped)) == 3


def uses_its_index_too(self, h, cache):
    index = self.index
    return cache.update(h, index) / (1 + index)


def uses_its_index_in_a_helper(self, h, cache):
    def with_own_cache(h, block):
        return Cache(appends).update(h, block.index)

    return cache.update(with_own_cache(h, self), self.index)


def sets_around(self, h, cache):
    SHARED.scale = 0.5
    h = cache.update(h, self.index)
    SHARED.scale = 1.0
    return h


def changes_options_afterwards(self, h, cache):
    options = {"scale": 1}
    h = cache.update(h, self.index, options)
    options["scale"] = 2
    return h


def reads_earlier_options(cache, h, index, options):
    scale = sum(each["scale"] for each in cache.entries.get("options", ()))
    cache.entries["options"] = (*cache.entries.get("options", ()), options)
    return h / (1 + scale)


def reads_options_afterwards(self, h, cache):
    options = {"scale": 1}
    return cache.update(h, self.index, options) * options["scale"]


def catches(self, h, cache):
    try:
        return cache.update(h, self.index)
    except KeyError:
        return h * 2


def in_third(change):
    """Does as `appends`, and then in the third block something else."""

    def store(cache, h, index, options):
        result = appends(cache, h, index, options)
        return change(cache, h, result, options) if index == 2 else result

    return store


def raises(cache, h, result, options):
    raise KeyError


AROUND_A_CACHE = {
    "uses its index too": (uses_its_index_too,),
    "uses its index in a helper": (uses_its_index_in_a_helper,),
    "reads the cache": (lambda self, h, cache: cache.update(h, self.index) / len(cache.entries),),
    "reads the cache's dict": (lambda self, h, cache: cache.update(h, self.index) / len(vars(cache)["entries"]),),
    "asks the cache": (lambda self, h, cache: cache.update(h, self.index) / cache.count(),),
    "passes a weight": (lambda self, h, cache: h * cache.update(self.norm.weight, self.index),),
    "sets what the cache reads": (sets_around, lambda cache, h, index, _: h * SHARED.scale),
    "sets what one cache call reads": (sets_around, in_third(lambda cache, h, result, _: result * SHARED.scale)),
    "changes options afterwards": (changes_options_afterwards, reads_earlier_options),
    "options are changed once": (
        reads_options_afterwards,
        in_third(lambda c, h, r, options: options.update(scale=3) or r),
    ),
    "raises once": (catches, in_third(raises)),
    "another shape once": (
        lambda self, h, cache: h + (lambda x: x.sum(0) / len(x))(cache.update(h, self.index)),
        in_third(lambda cache, h, result, _: result[:2]),
    ),
    "its argument once": (
        lambda self, h, cache: h * (1 if cache.update(h, self.index) is h else 0.5),
        in_third(lambda cache, h, result, _: h),
    ),
    "a new attribute once": (
        lambda self, h, cache: cache.update(h, self.index) * (2 if hasattr(cache, "flag") else 1),
        in_third(lambda cache, h, result, _: setattr(cache, "flag", True) or result),
    ),
    "a shared setting once": (
        lambda self, h, cache: cache.update(h, self.index) * SHARED.scale,
        in_third(lambda cache, h, result, _: setattr(SHARED, "scale", 4.0) or result),
    ),
    "a break once": (
        lambda self, h, cache: cache.update(h, self.index),
        in_third(lambda cache, h, result, _: result * int(h.sum() < 1e9)),
    ),
}


@pytest.mark.parametrize("name", AROUND_A_CACHE)
def test_blocks_that_share_more_with_their_cache_than_tensors(name, monkeypatch):
    monkeypatch.setattr(SHARED, "scale", 1.0)
    Twins(Resetting(Cached(*AROUND_A_CACHE[name]))).step(rows(8))


class Resetting(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        SHARED.scale = 1.0
        return self.model(x) / 16
