"""Moves what a trace knows about one module over to another: the sources of its parts, and their guards."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch._dynamo.guards import GuardManagerType
from torch._dynamo.source import ChainedSource, LocalSource, TypeSource
from torch._guards import Guard, Source


def lineage(source: Any) -> Iterator[Any]:
    """The source, and each that it was reached through."""
    while isinstance(source, ChainedSource):
        yield source
        source = source.base
    yield source


def names_in(source: Any) -> set[str]:
    """Of the attributes and keys that lead to it."""
    names = (getattr(each, field, None) for each in lineage(source) for field in ("member", "index"))
    return {each for each in names if isinstance(each, str)}


def match_setting(builder: Any, guard: Guard) -> None:
    """The guard on a constant that was only handed to a hole."""
    builder.CONSTANT_MATCH(guard)


def is_below(source: Any, root: Any) -> bool:
    return root.name in source.name and any(each.name == root.name for each in lineage(source))


def starts_at_argument(source: Any, tx: Any) -> bool:
    """Then no other function can reach it by the same source, as it could a global."""
    *_, base = lineage(source)
    return isinstance(base, LocalSource) and base.local_name not in tx.output.root_tx.f_code.co_freevars


class Knowledge:
    """The guards on the parts of some modules. Those on their classes hold for any module of the same type."""

    def __init__(self, output: Any, roots: list[Any]) -> None:
        def is_part(source: Any) -> bool:
            is_inside = any(is_below(source, root) for root in roots)
            return is_inside and not any(isinstance(each, TypeSource) for each in lineage(source))

        guards = [guard for guard in output.guards if is_part(guard.originating_source)]
        self._guards = _folded([guard for guard in guards if guard.create_fn_name() != "TENSOR_MATCH"])
        self._ordered = list(filter(is_part, output.guard_on_key_order))
        self.tensors = {source: each for source, each in output.input_source_to_var.items() if is_part(source)}
        guards = [guard for guard in guards if guard.create_fn is not match_setting]
        options = [each for guard in guards for each in getattr(guard.create_fn, "keywords", {}).values()]
        self.names = {each for each in options if isinstance(each, str)}  # of all attributes that were used
        self.names.update(*(names_in(guard.originating_source) for guard in guards))

    def install(self, output: Any, move: "Move") -> None:
        output.guard_on_key_order.update(map(move, self._ordered))
        for guard in self._guards:
            check: Any = guard.create_fn
            if other := getattr(check, "keywords", {}).get("source_b"):
                check = functools.partial(check, source_b=move(other))
            copy = Guard(move(guard.originating_source), check, user_stack=guard.user_stack)
            output.guards.add(copy, collect_debug_stack=False)


def _folded(guards: list[Guard]) -> list[Guard]:
    """Most guards say that a module lacks hooks or an attribute. One guard for each module is far quicker to make."""
    kept: list[Guard] = []
    facts: dict[Source, dict[str, Any]] = defaultdict(lambda: {"empty": [], "absent": []})
    for guard in guards:
        source: Any = guard.originating_source
        if guard.create_fn_name() == "EMPTY_NN_MODULE_HOOKS_DICT":
            facts[source.base]["empty"].append(source.member)
        elif guard.create_fn_name() == "NOT_PRESENT_IN_GENERIC_DICT":
            facts[source]["absent"].append(guard.create_fn.keywords["attr"])  # type: ignore[attr-defined]
        else:
            kept.append(guard)
    stack = guards[0].user_stack if guards else None
    return kept + [
        Guard(key, functools.partial(_check_module, **each), user_stack=stack) for key, each in facts.items()
    ]


def _check_module(builder: Any, guard: Guard, empty: list[str], absent: list[str]) -> None:
    attributes, name, kind = vars(builder.get(guard)), guard.name, GuardManagerType.GUARD_MANAGER
    example = builder._get_generic_dict_manager_example_value(attributes)
    manager = builder.get_guard_manager(guard).get_generic_dict_manager(f"{name}.__dict__", example, kind)
    for key in dict.fromkeys(absent):
        manager.add_dict_contains_guard(False, key, [f"not ___dict_contains({key!r}, {name}.__dict__)"], None)
    for key in dict.fromkeys(empty):
        hooks = manager.dict_getitem_manager(key, f"{name}.{key}", attributes[key], kind)
        hooks.add_dict_length_check_guard(0, [f"not {name}.{key}"], None)


class Move:
    """Turns a source below one of the old roots into the same below the new one."""

    def __init__(self, roots: list[tuple[Any, Any]]) -> None:
        self._roots = {old.name: new for old, new in roots}
        self._moved: dict[int, Any] = {}

    def __call__(self, source: Any) -> Any:
        if id(source) not in self._moved:
            self._moved[id(source)] = self._roots.get(source.name) or self._rebuilt(source)
        return self._moved[id(source)]

    def _rebuilt(self, source: Any) -> Any:
        if not isinstance(source, ChainedSource):
            return source
        return dataclasses.replace(source, **{name: self(each) for name, each in _links(source)})


def _links(source: Any) -> Iterator[tuple[str, Source]]:
    return ((name, each) for name, each in vars(source).items() if isinstance(each, Source))
