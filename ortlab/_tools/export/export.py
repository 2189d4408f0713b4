"""`ortlab.export`: checks its arguments, and puts the first sound draft in the place of any old files."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ortlab._base.errors import DEBUG_SWITCH, OrtlabError, describe_own_fault, warn
from ortlab._base.files import Destination, replacing
from ortlab._base.nested import own_loss
from ortlab._base.torch_internals import modules
from ortlab._capture import transitions
from ortlab._capture.dynamo import conversion
from ortlab._capture.state import is_wrapped, state_of
from ortlab._engine.fitness import misfit_of
from ortlab._engine.providers.file import FILE
from ortlab._engine.recompute.spec import OFF
from ortlab._ir.precision import HALF, INPUT_TYPES, dtype_name
from ortlab._tools.arguments import check_function, given_inputs, last_inputs, plain_model

from . import files
from .draft import changing_axes, first_sound_draft, without_constants_of_loss
from .example import GIVE_A_LOSS, Example, Job, PyTorchFails, prepared, tensors_of
from .optimizers import KINDS
from .result import Exported, notes_about, warnings_about


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[..., Tensor] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    grad_norm: bool = False,
    outputs: bool = False,
    force: bool = False,
) -> Exported:
    """Writes a model, or a whole training step, as one ONNX file that needs neither PyTorch nor ortlab.

        ortlab.export(model, "model.onnx", (x,))
        ortlab.export(model, "step.onnx", (x, y), loss=F.cross_entropy, optimizer=optimizer)

    A step is a pure function. It takes the batch and every tensor of step.safetensors, which is written beside it, and
    gives `loss` and `next.KEY` for each tensor that it changes. To follow a scheduler, feed `lr`, and `optimizer.betas`
    or `optimizer.momentum`. To clip, feed `max_grad_norm`.

    The file is run beside PyTorch before it is written. The model, the optimizer and the generators stay as they are.

    Args:
        model: Plain or wrapped. An inference model is exported in eval mode, and a step in the present mode, with a
            wrapper's recompute choice.
        path: Ends in .onnx.
        args, kwargs: An example of the call; with neither, a wrapped model's last. Batch and length may change later.
        loss: From the model's output to a scalar. It is also given the arguments that it names, and those that
            `forward` has no place for. Without it: a scalar output, or its `.loss`.
        optimizer: SGD, Adam or AdamW, with its present state. With a loss but no optimizer, the file gives `grad.KEY`.
        grad_norm: A step also gives `grad_norm`, the norm of all gradients before clipping.
        outputs: A step also gives what the model returns, as `output` or `output.KEY`.
        force: Replace files that export did not write.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file name, not {type(path).__name__}: export(model, path, args)")
    job = _job(model, args, kwargs, loss, optimizer, grad_norm, outputs)
    tensors = tensors_of(job.model).values()
    nbytes = sum(each.nbytes * (2 if each.dtype in HALF else 1) for each in tensors if each.layout == torch.strided)
    destinations = files.destinations(path, job.is_step, nbytes, force)
    try:
        transitions.announce(f"Exporting {destinations[0].path.name}")
        return _write(job, destinations)
    except PyTorchFails as failure:
        raise (failure.__cause__ or failure) from None  # the model's own error
    except (OrtlabError, MemoryError, Warning):
        raise
    except Exception as error:
        if os.environ.get(DEBUG_SWITCH) == "1":
            raise
        raise OrtlabError(
            f"{describe_own_fault(error, 'exporting')}. This is a fault in ortlab, not in your model. Set the "
            f"environment variable {DEBUG_SWITCH}=1 to raise it with its full traceback."
        ) from error
    finally:
        transitions.announce(None)


def _write(job: Job, destinations: list[Destination]) -> Exported:
    path = destinations[0].path
    is_half = any(each.dtype in HALF for each in job.model.parameters())
    with replacing(*destinations) as hidden, prepared(job) as job:
        job = without_constants_of_loss(job)
        axes = changing_axes(job)
        draft, cause = first_sound_draft(job, axes, hidden)
        notes = list(notes_about(draft))
        if is_half:
            notes.append("Half-precision weights are stored as float32, in which ONNX Runtime computes.")
        for message in warnings_about(draft, axes, cause):
            warn(f"{path.name}: {message}")
        drafts = {each.path: hidden.with_name(each.path.name) for each in destinations}
        if unforeseen := set(hidden.parent.iterdir()) - set(drafts.values()):  # constants have passed the 2 GB
            raise OrtlabError(f"cannot write {path.with_name(unforeseen.pop().name)}: it exists. Choose another name.")
        sizes = {path: each.stat().st_size for path, each in drafts.items() if each.exists()}
    return Exported(job.kind, sizes, tuple(notes), draft.outline, tuple(job.example.tensors))


def _job(model: Any, args: Any, kwargs: Any, loss: Any, optimizer: Any, grad_norm: bool, outputs: bool) -> Job:
    plain = plain_model(model, "export")
    if isinstance(model, torch.jit.ScriptModule) or modules.is_compiled(model):
        raise TypeError("this model is scripted or compiled; export the module that it was made from")
    check_function("loss", loss)
    if isinstance(loss, type):
        raise TypeError(f"the loss is the class {loss.__name__}; give an instance of it, as in {loss.__name__}()")
    args, kwargs = given_inputs(args, kwargs)
    if optimizer is not None:
        optimizer = _plain_optimizer(optimizer)
    elif loss is None and (grad_norm or outputs):
        raise TypeError(f"only a training step has further outputs to ask for; {GIVE_A_LOSS}")
    recompute = state_of(model).engine.recompute.spec if is_wrapped(model) else OFF
    if misfit := misfit_of(plain, FILE.name):
        raise OrtlabError(f"cannot export a model that is {misfit.kind}: {misfit.cure}")
    conversion.warm_up()
    if fault := conversion.check_dynamo():
        raise OrtlabError(fault)
    if is_wrapped(model) and not (args or kwargs):
        args, kwargs = last_inputs(model)
    trained_on = own_loss if loss is None and optimizer is not None else loss
    example = replace(Example.of(plain, args, kwargs, loss), loss=trained_on, gives_outputs=outputs)
    if not example.tensors:
        raise OrtlabError("the call has no tensor in it; give an example, as in ortlab.export(model, path, (x,))")
    for name, tensor in example.tensors.items():
        if tensor.device != FILE.device or tensor.is_nested or tensor.layout != torch.strided or not tensor.numel():
            raise OrtlabError(f"{name} must be a dense tensor on {FILE.device_name} that is not empty")
        if tensor.dtype not in INPUT_TYPES:
            raise OrtlabError(f"{name} is {dtype_name(tensor.dtype)}; convert it with .float() or .long()")
    return Job(plain, example, optimizer, recompute, grad_norm)


def _plain_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    while type(optimizer).__module__ == "accelerate.optimizer":  # its wrapper changes nothing in the step itself
        optimizer = optimizer.optimizer
    if isinstance(optimizer, type):
        name = optimizer.__name__
        raise TypeError(f"the optimizer is the class {name}; give an instance of it, as in {name}(model.parameters())")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be an instance from torch.optim, not {type(optimizer).__name__}")
    if type(optimizer) not in KINDS:
        raise OrtlabError(
            f"cannot export {type(optimizer).__name__}: a file can hold torch.optim's SGD, Adam or AdamW. Use one of "
            "them, or give a loss and no optimizer, for a file that returns the gradients."
        )
    if modules.has_step_hooks(optimizer):
        raise OrtlabError("cannot export the optimizer's step hooks, since a file runs no Python; remove them")
    return optimizer
