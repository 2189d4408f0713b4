"""`%ort_compare` and `%%ort_compare`."""

from argparse import Namespace
from collections.abc import Callable
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import argument
from IPython.display import display

import ortlab
from ortlab._tools.notebook import parsing

from .base import LOSS, MODEL_OR_CALL, Shell, compiled, loss_of, magic


@magic("line_cell")
@LOSS
@argument("--recompute", action="append", default=[], metavar="SPEC", help="ortlab under this spec; may repeat")
@argument("--provider", action="append", default=[], metavar="NAME", help="ortlab on this provider; may repeat")
@argument("--fast", action="store_true", help="ortlab with fast=True")
@argument("--peer", action="append", default=[], choices=("checkpoint", "compile"), help="a rival; may repeat")
@argument("--batch", type=parsing.sizes, metavar="8,16,32", help="sweep over these batch sizes")
@argument("--length", type=parsing.sizes, metavar="64,128", help="sweep over these lengths")
@argument("--train", type=int, default=0, metavar="STEPS", help="overlay training curves of this many steps")
@argument("--no-memory", action="store_true", help="do not measure memory")
@argument("-r", type=int, metavar="ROUNDS", help="rounds of timing")
@argument("-n", type=int, metavar="STEPS", help="steps in each round")
@argument("-q", action="store_true", help="show nothing")
@argument("-o", action="store_true", help="return the Comparison")
@argument("-v", metavar="NAME", help="keep the Comparison in this variable")
@MODEL_OR_CALL
def ort_compare(shell: Shell, flags: Namespace, cell: str | None = None) -> "ortlab.Comparison | None":
    """Measure speed, memory and agreement against plain PyTorch. The model is left as it was.

    Examples:
        %ort_compare model(**batch)
        %ort_compare model --recompute off --recompute 50% --peer checkpoint

    As a cell magic it measures your own step, with each contender under the model's name:
        %%ort_compare model
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    """
    if cell is not None and not flags.model.isidentifier():
        raise UsageError(f"%%ort_compare takes the name that the cell calls the model by, not {flags.model}")
    target = parsing.find_target(flags.model, shell.user_ns)
    if target.function not in (None, target.model):
        raise UsageError(f"to compare a method, write the step in a cell under %%ort_compare {target.name}")
    settings: list[dict[str, Any]] = [{"recompute": parsing.read_spec([spec])} for spec in flags.recompute]
    settings += [{"provider": name} for name in flags.provider]
    if flags.fast:
        settings.append({"fast": True})
    sweep = {axis: sizes for axis in ("batch", "length") if (sizes := getattr(flags, axis))}
    result = ortlab.compare(
        target.model,
        target.args,
        target.kwargs,
        loss=loss_of(flags, shell.user_ns),
        step=None if cell is None else _as_step(compiled(shell, cell), shell.user_ns, target.name),
        settings=settings or None,
        peers=flags.peer,
        sweep=sweep or None,
        train=flags.train,
        rounds=flags.r,
        repeats=flags.n,
        memory=not flags.no_memory,
        progress=not flags.q,
    )
    if flags.v:
        shell.user_ns[flags.v] = result
    if not flags.q:
        display(result)
    return result if flags.o else None


def _as_step(code: CodeType, notebook: dict[str, Any], name: str) -> Callable[[Any], None]:
    model = notebook[name]

    def step(contender: Any) -> None:
        # The name is rebound in the notebook itself, so that functions which the cell calls see the contender too.
        # What the cell assigns goes to a copy.
        notebook[name] = contender
        try:
            exec(code, dict(notebook))
        finally:
            notebook[name] = model

    return step
