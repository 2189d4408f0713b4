"""The checkpoints that come nearest to a selection in ORT, for taking it to plain PyTorch."""

from ortlab._engine.recompute.uses import Selection
from ortlab._step.plans import Checkpoints, Spec

from .choosing import choose_by_name
from .modules import ModuleTree, around_blocks, modules_around


def nearest_checkpoints(spec: Spec, selection: Selection, modules: ModuleTree) -> Checkpoints:
    """Each rebuilt value is put under a checkpoint around its layer's parent, which also holds what reads it."""
    if (named := choose_by_name(spec, modules.classes)) is not None:
        return named
    parents = {each for path in modules.classes for each in modules_around(path)}
    too_large = around_blocks(modules.classes)
    repeats_products: dict[str, bool] = {}
    for use, rebuilt in selection.items():
        for node in use.flow.walk(rebuilt)[1]:
            path = use.modules[node.place.call]
            owners = [each for each in (*modules_around(path), path) if each in parents and each in modules.classes]
            if owners and owners[-1] not in too_large:
                repeats_products[owners[-1]] = repeats_products.get(owners[-1], False) or node.is_heavy
    outermost: dict[str, bool] = {}
    for path, repeats in repeats_products.items():
        owner = next(each for each in (*modules_around(path), path) if each in repeats_products)
        outermost[owner] = outermost.get(owner, True) and not repeats
    return outermost
