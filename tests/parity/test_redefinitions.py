"""Cells that change what a traced model reads. Dynamo by itself misses each on some release of torch."""

import abc
import sys
from unittest import mock

import pytest

import ortlab

from .harness import Sandwich, Twins, rows

ORDERED = "table = {'a': 2, 'bb': 3}"
REORDER = "table['a'] = table.pop('a')"
LOOKUP = f"{ORDERED}\ndef look_up(key):\n  try: return table[key]\n  except KeyError: return 1"
CONFIG = "@dataclasses.dataclass\nclass Config: scale: int = 2\nconfig = Config()"
ABSTRACT = "class Scaled(abc.ABC): pass\nclass Thing: pass\nthing = Thing()"
INHERITED = """
class Base:
    size, steps = 2, [2]
    def scale(self): return 2
class Child(Base):
    def scale(self): return super().scale()
    def inherited_size(self): return super().size
    def first_step(self): return super().steps[0]
"""

# A first cell, the factor that the model reads, and later cells.
CASES = [
    ("class Settings: scale = 2", "Settings.scale", "Settings.scale = 3"),
    ("class Base: sizes = (2, 3)\nclass Settings(Base): pass", "Settings.sizes[0]", "Base.sizes = (4, 3)"),
    ("class Settings: pass", "vars(Settings).get('scale', 2)", "Settings.scale = 3"),
    ("class Settings: pass", "getattr(Settings(), 'scale', 2)", "Settings.scale = 3"),
    ("class Settings: scale = property(lambda _: 2)", "Settings().scale", "Settings.scale = property(lambda _: 3)"),
    ("class Settings: scale = functools.cached_property(lambda _: 2)\nown = Settings()", "own.scale", "own.scale = 3"),
    ("settings = types.ModuleType('settings')", "getattr(settings, 'scale', 2)", "settings.scale = 3"),
    ("def helper(): pass", "1 + hasattr(helper, 'scale')", "helper.scale = 3"),
    ("pass", "round(2.5)", "def round(number): return int(number + 0.5)"),
    ("chosen = unset = object()", "1 + (chosen is unset)", "chosen = object()"),
    ("class Name(str): pass\nname = Name('a')", "1 + (name == 'a')", "name = Name('b')"),
    ("layers = {1, 2}", "1 + (3 in layers)", "layers.add(3)"),
    (INHERITED, "Child().scale()", "Base.scale = lambda self: 3"),
    (INHERITED, "Child().inherited_size()", "Base.size = 3"),
    ("pass", "float(torch.ones(2).norm(1) > 3) + 1", "patch(torch.Tensor, 'norm', lambda self, p: self.sum() * 2)"),
    (INHERITED, "Child().first_step()", "Base.steps[0] = 3"),
    (
        INHERITED + "class Empty(Base): size = 0\nclass Both(Child, Empty): pass",
        "1 + Both().inherited_size()",
        "Empty.size = 1",
    ),
    (ABSTRACT, "1 + isinstance(thing, Scaled)", "Scaled.register(Thing)"),
    (ABSTRACT, "1 + isinstance(2, (str, Scaled))", "Scaled.register(int)"),
    (ABSTRACT, "1 + issubclass(Thing, collections.abc.Set)", "collections.abc.Set.register(Thing)"),
    ("class Meta(type): scale = 2\nclass Settings(metaclass=Meta): pass", "Settings.scale", "Meta.scale = 3"),
    ("scale = 2\nfirst_scale = functools.cache(lambda: scale)", "first_scale() + scale", "scale = 3"),
    ("make = lambda k: lambda: k\nfirst, second = make(1), make(1)", "1 + (first is second)", "second = first"),
    ("sizes = {2}", "1 + isinstance(next(iter(sizes)), int)", "sizes = {2.0}"),
    ("def size(a, b=2): return a", "size(1)", "size.__code__ = (lambda b, a=2: a).__code__"),
    ("table, key = {'a': 0}, 'a'", "1 + (key in table)", "del table[key]"),
    ("table, key = {}, torch.nn.Tanh()", "table.get((key, 0), 1)", "table[key, 0] = 2"),
    ("sizes = (2,)", "1 + isinstance(sizes[0], int)", "sizes = (2.0,)"),
    ("zero = 0.0", "2 + math.copysign(1, zero)", "zero = -0.0"),
    ("first, second = torch.nn.Tanh(), torch.nn.Tanh()", "1 + (first is second)", "second = first"),
    ("first, second = [], []", "first.append(1) or len(second) + first.pop()", "second = first"),
    ("first, second = {}, {}", "first.update(a=1) or len(second) + first.pop('a')", "second = first"),
    (LOOKUP, "look_up('c')", "table['c'] = 5"),
    (ORDERED + "\nkey = 'c'", "table.get(key * 2, 1)", "table['cc'] = 5"),
    ("table = collections.OrderedDict(a=2, b=3)", "next(iter(table.values()))", "table.move_to_end('a')"),
    ("Mode = enum.Enum('Mode', 'a b')\nmode = Mode.a", "mode.value + Mode.b.value", "mode = Mode.b"),
    ("local = threading.local()", "getattr(local, 'scale', 2)", "local.scale = 3"),
    (CONFIG, "1 + (config == Config())", "config.scale = 3"),
    (ORDERED, "sum((table | {'c': 1}).values())", "table['d'] = 5"),
    (ORDERED, "len(list(table)[0])", REORDER),
    (ORDERED, "len(tuple(table)[0])", REORDER),
    (ORDERED, "next(iter({**table}.values()))", REORDER),
]


@pytest.fixture
def notebook(monkeypatch):
    with mock.patch.dict(vars(sys.modules["__main__"]), patch=monkeypatch.setattr):
        yield sys.modules["__main__"]


@pytest.mark.parametrize(("first", "factor", "later"), CASES, ids=[factor for _, factor, _ in CASES])
def test_a_later_cell_changes_what_the_model_reads(first, factor, later, notebook):
    exec("import abc, collections, dataclasses, enum, functools, math, threading, torch, types", vars(notebook))
    exec(f"{first}\ndef filling(self, h): return h * ({factor})", vars(notebook))
    twins, before = Twins(Sandwich(notebook.filling)), None
    for cell in "pass", later:
        exec(cell, vars(notebook))
        twins.step(rows())
        assert before != (before := notebook.filling(None, 1))


def test_registering_another_class_causes_no_trace():
    class Scaled(abc.ABC):  # noqa: B024
        pass

    twins = Twins(Sandwich(lambda self, h: h * (1 + isinstance(self, Scaled))))
    twins.step(rows())
    Scaled.register(int)
    twins.step(rows())
    assert len(ortlab.transitions(twins.wrapped)) == 1


@pytest.mark.parametrize(
    "statements",
    [
        "import edited.part; part = edited.part",
        "from edited import part",
        "import edited.part as part",
        "from . import part",
    ],
)
def test_a_module_that_forward_imports(statements, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited").mkdir()
    script = {"__name__": "edited.model", "__package__": "edited"}
    exec(f"def filling(self, h):\n  {statements}\n  return part.scaled(h) + part.shift", script)
    twins = Twins(Sandwich(script["filling"]), strict=True)
    for number in 2, 3:
        source = f"import torch\nshift, factor = torch.full([1], {number}), {number}\nscaled = lambda h: h * factor"
        (tmp_path / "edited/part.py").write_text(source)
        twins.step(rows())
        del sys.modules["edited"], sys.modules["edited.part"]


SCRIPT = """
import torch
shift, factor, calls = torch.ones(1), 2, 0
def filling(self, h):
    global calls
    calls += 1
    return h * round(factor) + shift
"""


@pytest.mark.parametrize("name", ["__main__", "not_importable"])
def test_a_function_reads_the_globals_of_its_own_script(name, notebook):
    script = {"__name__": name}
    exec(SCRIPT, script)
    vars(notebook).update(shift=script["shift"] * 7, factor=2, calls=0)  # as after %run and a later cell
    twins = Twins(Sandwich(script["filling"]), strict=True)
    for cell in "pass", "factor = 3", "shift = shift + 1":
        exec(cell, script)
        twins.step(rows())
    assert (script["calls"], notebook.calls) == (6, 0)
