"""`%ort_estimate`."""

import ast
from argparse import Namespace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import argument
from IPython.display import display

from ortlab._tools.notebook import parsing

from .base import MODEL_OR_CALL, Shell, magic


@magic("line")
@argument("--within", type=parsing.memory_size, metavar="SIZE", help="the memory that the process may use: 4GB")
@argument("--optimizer", metavar="NAME", help="your optimizer, a class of torch.optim such as AdamW, or adamw_8bit")
@argument("--device", metavar="NAME", help="cuda, to estimate for a GPU that this machine need not have")
@argument("--weights", metavar="FORMAT", help="nf4 or int8, to estimate as if bitsandbytes had quantized the model")
@argument("-v", metavar="NAME", help="keep the estimate in this variable")
@MODEL_OR_CALL
def ort_estimate(shell: Shell, flags: Namespace) -> None:
    """Predict a training step's peak memory at any batch and length, and say what fits. The call is not run.

    Examples:
        %ort_estimate model(**batch) --within 4GB --optimizer optimizer
        %ort_estimate model(x, y) --optimizer AdamW -v estimate
        %ort_estimate model(**batch) --device cuda --weights nf4 --optimizer adamw_8bit --within 24GiB
    """
    from ortlab._tools.estimate.estimate import estimate_for_variable

    notebook = shell.user_ns
    target = parsing.find_target(_call_of_model(flags.model, notebook), notebook)
    if target.function not in (None, target.model) and target.function.__name__ != "forward":
        raise UsageError(f"an estimate takes a call of the model itself, such as {target.name}(x), not of a method")
    optimizer = flags.optimizer
    if optimizer and (optimizer in notebook or not optimizer.isidentifier()):
        optimizer = parsing.evaluate(optimizer, notebook)
    variable = "model" if "(" in target.name else target.name
    result = estimate_for_variable(
        variable, target.model, target.args, target.kwargs, optimizer, flags.within, flags.device, flags.weights
    )
    if flags.v:
        notebook[flags.v] = result
    display(result)


def _call_of_model(source: str, notebook: dict[str, Any]) -> str:
    """The model's call in `loss_fn(model(x), y)` or `model(**batch).loss.backward()`. Evaluating these would run it."""
    from torch.nn import Module

    try:
        tree = ast.parse(source, mode="eval").body
    except SyntaxError:  # `find_target` says so
        return source
    for call in _calls_in(tree):
        if not _calls_in(call.func):
            function = parsing.evaluate(ast.unparse(call.func), notebook)
            owner = getattr(function, "__self__", function)
            has_weights = isinstance(owner, Module) and next(owner.parameters(), None) is not None  # a loss has none
            if has_weights and (function is owner or function.__name__ not in ("train", "eval", "to")):
                return ast.unparse(call)
    return source


def _calls_in(tree: ast.expr) -> list[ast.Call]:
    """Outermost first."""
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
