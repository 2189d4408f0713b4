"""Writes a recompute choice as a few lines of plain PyTorch, which need no ortlab."""

import itertools
import json
import re
from collections.abc import Collection, Iterable

from ortlab._step.plans import Checkpoints

from .modules import ModuleTree, holders_of_blocks, modules_around, parents_in
from .spec import RecomputeSpec
from .uses import Selection

_WIDTH = 100
_PRODUCTS = """\
def is_product(context, op, *args, **kwargs):
    return any(word in op.__name__.split(".")[0] for word in ("mm", "convolution", "scaled_dot_product"))
"""
_KEEPING_BUFFERS = """\
@contextmanager
def keeping_buffers(module, context):  # so that BatchNorm's statistics are updated once
    before = [buffer.clone() for buffer in module.buffers()]
    try:
        with context:
            yield
    finally:
        for buffer, old in zip(module.buffers(), before):
            buffer.data.copy_(old)

def contexts(module, make):
    first, again = make()
    return first, keeping_buffers(module, again)
"""


def plain_code(checkpoints: Checkpoints, modules: ModuleTree, variable: str = "model") -> str:
    """To be run once, on the plain model in this variable."""
    if not checkpoints:
        return "# Nothing is rebuilt, so there is nothing to add."
    with_statistics = (path for path, kind in modules.classes.items() if "BatchNorm" in kind or "InstanceNorm" in kind)
    has_statistics = any(each in checkpoints for path in with_statistics for each in (*modules_around(path), path))
    imports = ["from functools import partial", "from torch.utils.checkpoint import checkpoint"]
    helpers = []
    if any(checkpoints.values()):
        imports[-1] += ", create_selective_checkpoint_contexts"
        helpers.append(_PRODUCTS)
    if has_statistics:
        names = "contextmanager" if all(checkpoints.values()) else "contextmanager, nullcontext"
        imports.insert(0, f"from contextlib import {names}")
        helpers.append(_KEEPING_BUFFERS)
    parts = ["\n".join(imports) + "\n", *helpers]
    if modules.has_cache:
        parts.append(f"{variable}.config.use_cache = False  # a block that runs twice would fill it twice\n")
    for keeps_products in sorted(set(checkpoints.values())):
        paths = [path for path, keeps in checkpoints.items() if keeps == keeps_products]
        parts.append(_loop(variable, paths, keeps_products, has_statistics))
    return "\n".join(parts).rstrip()


def _loop(variable: str, paths: Collection[str], keeps_products: bool, has_statistics: bool) -> str:
    make = "partial(create_selective_checkpoint_contexts, is_product)" if keeps_products else ""
    if has_statistics:
        make = f"partial(contexts, module, {make or 'lambda: (nullcontext(), nullcontext())'})"
    lists = _lists(paths)
    names = " + ".join(lists)
    if len(names) > _WIDTH:
        names = "(\n    " + "\n    + ".join(lists) + "\n)"
    lines = [f"for name in {names}:", f"    module = {variable}.get_submodule(name)"]
    options = "use_reentrant=False"
    if make:
        lines.append(f"    context_fn = {make}")
        options += ", context_fn=context_fn"
    return "\n".join([*lines, f"    module.forward = partial(checkpoint, module.forward, {options})\n"])


def _lists(paths: Iterable[str]) -> list[str]:
    """Python for lists of the paths, with each run of numbered siblings as a comprehension."""
    families: dict[tuple[str, str], list[int]] = {}
    singles = []
    lists = []
    for path in paths:
        if found := re.fullmatch(r"([A-Za-z_.]*)(0|[1-9]\d*)([\w.]*)", path, re.ASCII):
            families.setdefault((found[1], found[3]), []).append(int(found[2]))
        else:
            singles.append(path)
    for (before, after), numbers in families.items():
        for _, pairs in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
            run = [number for _, number in pairs]
            bounds = f"{run[0]}, {run[-1] + 1}" if run[0] else run[-1] + 1
            if len(run) > 2:
                lists.append(f'[f"{before}{{i}}{after}" for i in range({bounds})]')
            else:
                singles += [f"{before}{number}{after}" for number in run]
    return [*lists, json.dumps(singles, ensure_ascii=False)] if singles else lists


def nearest_checkpoints(spec: RecomputeSpec, selection: Selection, modules: ModuleTree) -> Checkpoints:
    """For a selection in ORT. Each rebuilt value is put under its layer's parent, which also holds what reads it."""
    if (named := modules.checkpoints_for(spec)) is not None:
        return named
    parents = parents_in(modules.classes) & modules.classes.keys()
    too_large = holders_of_blocks(modules.classes)
    repeats_products: dict[str, bool] = {}
    for use, rebuilt in selection.items():
        for node in use.flow.walk(rebuilt)[1]:
            path = use.modules[node.place.call]
            owners = [each for each in (*modules_around(path), path) if each in parents]
            if owners and owners[-1] not in too_large:
                repeats_products[owners[-1]] = repeats_products.get(owners[-1], False) or node.is_heavy
    outermost: dict[str, bool] = {}
    for path, repeats in repeats_products.items():
        owner = next(each for each in (*modules_around(path), path) if each in repeats_products)
        outermost[owner] = outermost.get(owner, True) and not repeats
    return outermost
