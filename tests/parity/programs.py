"""Writes seeded Python programs: models that read and change every kind of Python state, in and between calls."""

import linecache
import random
import sys
import textwrap
import types

PRELUDE = """
import collections, contextlib, dataclasses, functools, itertools, os, random, types
import torch
from torch import nn
from tests.capture.helpers import Double

LEVEL = 1
TABLE = {"a": 1}
os.environ["ORTLAB_TEST_SWITCH"] = "on"
os.environ.pop("ORTLAB_TEST_EXTRA", None)

def make_counter():
    count, log = 0, {"entered": 0}
    def bump():
        nonlocal count
        count += 1
        return count
    class Scope:
        def __enter__(self):
            log["entered"] += 1
        def __exit__(self, *error):
            pass
    return bump, lambda: count + log["entered"], lambda: Scope()

def make_scaler(factor):
    return lambda value=1: value * factor

def helper(value=2):
    return value + 1

def other_helper(value=5):
    return value + 2

def endless():
    value = 0
    while True:
        value += 1
        yield value

@dataclasses.dataclass
class Settings:
    depth: int = 1
    shared = 2
    def __call__(self):
        return self.depth
    def __len__(self):
        return 3

class Slotted:
    __slots__ = ("value",)

class Base(nn.Module):
    member = 1
    def inherited(self):
        return 1
    def chained(self):
        return 1

class Model(Base):
    own_member = 1
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))
        self.norm, self.drop, self.total = nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Buffer(torch.zeros(4))
        self.norm.eps = 0.1  # a few tanh layers make the rows equal, and the norm would then magnify rounding
        self.count, self.rate, self.flag, self.word, self.maybe = 0, 0.5, True, "a", None
        self.items, self.pair, self.table, self.seen = [1, 2], (1, 2), {"a": 1, "b": 2}, {1}
        self.alias = self.items
        self.ordered, self.tally = collections.OrderedDict(a=1, b=2), collections.Counter(a=1)
        self.groups, self.queue = collections.defaultdict(int), collections.deque([1], maxlen=2)
        self.bump, self.peek, self.scope = make_counter()
        self.scaler, self.act, self.bound = make_scaler(2), torch.Tensor.sin, functools.partial(helper, 1)
        self.settings, self.slotted, self.space = Settings(), Slotted(), types.SimpleNamespace(value=1)
        self.slotted.value = 1
        self.ticks, self.cycle, self.stream = itertools.count(), itertools.cycle([1, 2, 3]), endless()
        self.cursor = iter(list(range(9999)))
        self.rng, self.generator = random.Random(1), torch.Generator(torch.get_default_device()).manual_seed(1)
    def method(self):
        return 1
    def chained(self):
        return super().chained() + 1
    @property
    def computed(self):
        return self.count + 1
    @staticmethod
    def static():
        return 1
    @classmethod
    def of_class(cls):
        return cls.own_member
    def stages(self, h):
        for block in self.blocks:
            h = self.drop(block(h))
            self.count += 1
            yield h
    def dump(self):
        plain = {name: repr(value) for name, value in vars(self).items() if name in SHOWN}
        draws = [next(self.ticks), next(self.cycle), next(self.stream), next(self.cursor), self.rng.random()]
        draws += [torch.rand((), generator=self.generator).item(), self.peek(), self.slotted.value]
        return plain, draws, LEVEL, TABLE, Model.own_member, Base.member, Settings.shared, self.alias is self.items

SHOWN = "count rate flag word maybe items alias pair table seen ordered tally groups queue settings space extra".split()
"""

# For each kind of state: expressions that give a number, changes that forward may make too, and changes between calls.
STATES = [
    (["self.count", "self.computed", "self.count % 2"], ["self.count += 1"], ["self.count = {n}"]),
    (["self.rate"], ["self.rate *= 0.5"], ["self.rate = {n} / 8"]),
    (["(1 if self.flag else 2)"], ["self.flag = not self.flag"], []),
    (["len(self.word)", "(self.word == 'a')"], ["self.word = 'b' * {n}"], ["self.word = 'a'"]),
    (["(self.maybe or 0)", "(self.maybe is None)"], ["self.maybe = {n}", "self.maybe = None"], []),
    (
        ["getattr(self, 'extra', 0)", "hasattr(self, 'extra')", "vars(self).get('extra', 0)"],
        ["self.extra = {n}", "vars(self).pop('extra', None)"],
        [],
    ),
    (
        ["sum(self.items)", "len(self.alias)", "self.items[-1]", "({n} in self.items)", "self.alias[0]"],
        ["self.items.append({n})", "self.items.reverse()", "self.items[0] += 1", "self.alias.insert(0, {n})"],
        ["self.items = list(self.items)", "self.alias = self.items", "self.items.sort()"],
    ),
    (["self.pair[0]", "len(self.pair)"], ["self.pair = self.pair[::-1]", "self.pair += ({n},)"], []),
    (
        ["self.table.get('c', 0)", "('c' in self.table)", "next(iter(self.table.values()))", "len(self.table)"],
        ["self.table['c'] = {n}", "self.table.pop('c', None)", "self.table['a'] = self.table.pop('a')"],
        ["self.table.update(a={n})", "self.table = dict(reversed(self.table.items()))"],
    ),
    (
        ["self.table.get(self.word, 0)", "self.table.setdefault('d', {n})", "sum({{**self.table}}.values())"],
        ["self.table.update(d={n})", "self.table.pop('d', 0)", "self.table |= {{'e': {n}}}"],
        ["self.word = 'b'", "self.table['b'] += 1"],
    ),
    (
        ["len(self.seen)", "({n} in self.seen)", "sum(self.seen)"],
        ["self.seen.add({n})", "self.seen.discard({n})", "self.seen ^= {{1, 2}}"],
        [],
    ),
    (
        ["next(iter(self.ordered.values()))", "list(self.ordered.values())[-1]"],
        ["self.ordered.move_to_end(next(iter(self.ordered)))", "self.ordered['a'] = self.ordered.pop('a') + 1"],
        ["self.ordered.move_to_end('b', last=False)"],
    ),
    (["self.tally['b']", "sum(self.tally.values())"], ["self.tally['b'] += 1", "self.tally.update('ab')"], []),
    (["self.groups[{n}]", "len(self.groups)"], ["self.groups[{n}] += 1", "self.groups.clear()"], []),
    (
        ["sum(self.queue)", "self.queue[0]", "self.queue.maxlen"],
        ["self.queue.append({n})", "self.queue.appendleft({n})", "self.queue.rotate()"],
        ["self.queue = collections.deque(self.queue, maxlen={n})"],
    ),
    (
        ["self.bump()", "self.peek()"],
        ["self.bump()", "with self.scope(): pass"],
        ["self.bump, self.peek, self.scope = make_counter()", "self.scope = make_counter()[2]"],
    ),
    (["self.scaler()"], ["self.scaler = make_scaler({n})"], ["self.scaler.__defaults__ = ({n},)"]),
    (
        ["helper()", "self.bound()"],
        [],
        [
            "helper.__code__ = other_helper.__code__",
            "helper.__defaults__ = ({n},)",
            "globals()['helper'] = lambda value=0: {n}",
            "self.bound = functools.partial(helper, {n})",
        ],
    ),
    (["LEVEL", "TABLE['a']"], ["globals()['LEVEL'] += 1", "TABLE['a'] += 1"], []),
    (
        ["self.member", "self.own_member", "self.of_class()", "type(self).member", "Base.member"],
        ["Base.member += 1", "type(self).own_member += 1", "Model.own_member = {n}"],
        ["Model.member = {n} + 9", "self.member = {n} + 5"],
    ),
    (
        ["self.method()", "self.inherited()", "self.chained()", "self.static()", "self.computed"],
        [],
        [
            "Model.method = lambda self: {n} + 1",
            "Model.method.__code__ = (lambda self: {n} + 5).__code__",
            "Model.inherited = lambda self: {n} + 1",
            "Base.inherited = Base.chained = lambda self: {n} + 5",
            "self.method = self.inherited = lambda: {n} + 9",
            "Model.static = staticmethod(lambda: {n} + 1)",
            "Model.computed = property(lambda self: {n} + 7)",
        ],
    ),
    (
        ["self.settings.depth", "self.settings.shared", "self.settings()", "len(self.settings)", "Settings()()"],
        ["self.settings.depth += 1", "Settings.shared += 1", "self.settings = Settings({n})"],
        ["Settings.__call__ = Settings.__len__ = lambda self: {n} + 5", "self.settings.shared = {n} + 9"],
    ),
    (["self.slotted.value", "self.space.value"], ["self.slotted.value += 1", "self.space.value += 1"], []),
    (["next(self.ticks)", "next(self.cycle)"], ["next(self.ticks)", "next(self.cycle)"], []),
    (["next(self.stream)", "next(self.cursor)"], ["next(self.stream)", "next(self.cursor)"], []),
    (["self.rng.random()", "self.rng.randint(0, 9)", "self.rng.choice([1, 5])"], ["self.rng.seed({n})"], []),
    (["random.random()", "random.randint(0, 9)", "random.gauss(0, 1)"], ["random.random()"], ["random.seed({n})"]),
    (
        ["torch.rand((), generator=self.generator)", "torch.rand(())"],
        ["self.generator.manual_seed({n})", "torch.manual_seed({n})"],
        [],
    ),
    (
        ["(os.getenv('ORTLAB_TEST_SWITCH') == 'on')", "int(os.environ.get('ORTLAB_TEST_EXTRA', 0))"],
        ["os.environ['ORTLAB_TEST_SWITCH'] = str({n})"],
        ["os.environ['ORTLAB_TEST_EXTRA'] = str({n})"],
    ),
    (
        ["self.total.sum()"],
        [
            "self.total += 1",
            "self.total.data.add_({n})",
            "self.total = self.total + 1",
            "self.total.data = self.total + 2",
        ],
        [],
    ),
    (
        ["self.act(h)", "self.inner(h)"],
        ["self.act = torch.Tensor.cos"],
        [
            "self.act = torch.tanh",
            "self.act = torch.Tensor.tanh",
            "self.inner = nn.Linear(4, 4, bias=False)",
            "vars(self)['inner'] = nn.Tanh()",
            "self.inner.register_forward_hook(lambda module, args, output: output * {n})",
        ],
    ),
    (
        ["self.blocks[{n} - 1](h)", "self.blocks[0](self.blocks[1](self.blocks[2](h)))"],
        ["self.blocks[{n} - 1].flip = True"],
        [
            "self.blocks[{n} - 1][1] = nn.Sigmoid()",
            "self.blocks[{n} - 1].requires_grad_(False)",
            "self.blocks[{n} - 1] = self.blocks[0]",
            "self.blocks[{n} - 1][0].register_forward_pre_hook(lambda module, args: args[0] * 2)",
        ],
    ),
]
WORK = ["h = self.inner(h).tanh()", "h = self.drop(h)", "h = self.norm(h)", "h = Double.apply(h) / 2", "kept = h.sin()"]
BLOCKS = [
    "for index in range(2):\n{body}",
    "for block in self.blocks:\n    h = block(h)\n{body}",
    "for index in range(3):\n{body}\n    if h.sum() > 0.3:\n        break",
    "for index in range(3):\n    if h.mean() < 0.03:\n        continue\n{body}\nelse:\n    h = h + kept",
    "turns = 0\nwhile turns < 2:\n    turns += 1\n{body}",
    "if h.sum() > 0.3:\n{body}",
    "if self.count > 1:\n{body}",
    "try:\n{body}\n    h = h[:, torch.tensor([0, 1, 2, 2 + {n}])]\nexcept IndexError:\n    h = h * 2",
    "try:\n{body}\n    h = h * self.table['c']\nexcept KeyError:\n    h = h - 1",
    "with contextlib.suppress(IndexError):\n{body}\n    h = h[:, torch.tensor([0, 1, 2, 2 + {n}])]",
    "with self.scope():\n{body}",
    "stages = self.stages(h)\nfor h in stages:\n{body}\n    if h.max() > 0.5:\n        break",
    "parts = (h * k for k in range(2))\nfor index in range(2):\n    h = Double.apply(h) / 3\n{body}\nh = sum(parts)",
    "outs = []\nfor index in range(3):\n{body}\n    outs.append(Double.apply(h) * index)\nh = sum(outs) / 6",
    "later = []\nfor index in range(2):\n{body}\n    later.append(lambda: h * index)\nh = later[0]() + kept",
]


class Source:
    """Generated Python."""

    def __init__(self, seed, source):
        self.seed = seed
        self.source = source

    def load(self, name, monkeypatch):
        """A module of its own, whose source can be found, as that of a file or a cell can."""
        module, filename = types.ModuleType(f"{name}_{self.seed}"), f"<{name} {self.seed}>"
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setitem(linecache.cache, filename, (0, None, self.source.splitlines(True), filename))
        exec(compile(self.source, filename, "exec"), vars(module))
        return module


class Program(Source):
    """`source` defines `Model`; `changes[k]` is run before call k, with the model as `self`."""

    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self._states = [STATES[seed % len(STATES)], *rng.sample(STATES, rng.randint(0, 2))]
        lines = ["h = kept = self.first(x)", *self._statements(rng.randint(2, 4), 2), self._use(self._states[0])]
        self.forward = "def forward(self, x):\n" + _indent([*lines, "return self.last(h + kept)"])
        super().__init__(seed, f"{PRELUDE}\n{self.forward}\nModel.forward = forward\n")
        choices = [change for _, inside, outside in self._states for change in (*inside, *outside)]
        self.changes = ["", ""] + [self._fill(rng.choice(choices)) for _ in range(4)]

    def __str__(self):
        return f"seed {self.seed}\n{self.forward}\nbetween calls: {self.changes}"

    def _fill(self, template, **fields):
        return template.format(n=self._rng.randint(1, 3), **fields)

    def _use(self, state):
        return f"h = h + {self._fill(self._rng.choice(state[0]))} / 8"

    def _statements(self, count, depth):
        return [self._statement(depth) for _ in range(count)]

    def _statement(self, depth):
        rng, state = self._rng, self._rng.choice(self._states)
        kind = rng.choice(["use", "change", "change", "work", "block" if depth else "use"])
        if kind == "change" and state[1]:
            return self._fill(rng.choice(state[1]))
        if kind == "block":
            body = _indent(self._statements(rng.randint(1, 2), depth - 1))
            return self._fill(rng.choice(BLOCKS), body=body)
        return rng.choice(WORK) if kind == "work" else self._use(state)


def _indent(statements):
    return textwrap.indent("\n".join(statements), "    ")
