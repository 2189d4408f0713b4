"""`%ort_export`."""

import re
from argparse import Namespace

from IPython.core.error import UsageError
from IPython.core.magic_arguments import argument
from IPython.display import display

import ortlab
from ortlab._step.blocks import paths_to
from ortlab._tools.notebook import parsing
from ortlab._tools.views.graph.scene import no_such_module

from .base import MODEL_OR_CALL, Shell, magic


@magic("line")
@argument("--loss", metavar="FUNCTION", help="turns the model's output, and any labels in the call, into a scalar")
@argument("--optimizer", metavar="NAME", help="an SGD, Adam or AdamW, whose step becomes a part of the file")
@argument("--grad-norm", action="store_true", help="a step also gives the norm of its gradients")
@argument("--outputs", action="store_true", help="a step also gives what the model returns")
@argument("--force", action="store_true", help="replace files that export did not write")
@argument("--netron", nargs="?", const="", metavar="MODULE", help="open the file, or one module of it, in Netron")
@argument("-v", metavar="NAME", help="keep the summary in this variable")
@MODEL_OR_CALL
@argument("path", help="the file to write, ending in .onnx")
def ort_export(shell: Shell, flags: Namespace) -> None:
    """Write a model, or a whole training step, as one ONNX file. The model and the optimizer are left as they were.

    Examples:
        %ort_export model(x) model.onnx
        %ort_export model(**batch) step.onnx --optimizer opt
        %ort_export model(x, y) step.onnx --loss F.cross_entropy --optimizer opt
    """
    namespace = shell.user_ns
    target = parsing.find_target(flags.model, namespace)
    if target.function not in (None, target.model):
        raise UsageError(f"only a call of the model itself can be exported, as in {target.name}(x)")
    if (unknown := re.search(r"{.+?}|\$\w+", flags.path)) and not re.search(r"{{|\$\$", flags.line):
        raise UsageError(f"cannot fill in {unknown[0]} in the file's name; is it defined?")
    options = {"grad_norm": flags.grad_norm, "outputs": flags.outputs, "force": flags.force}
    for name in "loss", "optimizer":
        if source := getattr(flags, name):
            options[name] = parsing.evaluate(source, namespace)
            if options[name] is None:  # as a Trainer's optimizer is before it trains
                raise UsageError(f"--{name} {source} is None")
    if flags.netron:
        _check_module(target, flags.netron, has_optimizer="optimizer" in options)
    exported = ortlab.export(target.model, flags.path, target.args, target.kwargs, **options)
    if flags.v:
        namespace[flags.v] = exported
    display(exported)
    if flags.netron is not None:
        display(exported.netron(flags.netron or None))


def _check_module(target: parsing.Target, module: str, has_optimizer: bool) -> None:
    """A file's nodes are named after modules, the seed, and each weight that the optimizer updates."""
    paths = ["seed", *(path for path, _ in target.model.named_modules())]
    if has_optimizer:
        paths += [path for key, _ in target.model.named_parameters() for path in paths_to(f"optimizer.{key}")]
    if module not in paths:
        raise no_such_module(target.name, module, dict.fromkeys(paths))
