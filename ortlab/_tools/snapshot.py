"""Remembers all that a step can change, so that a tool can run it again and again, and leave no trace."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.distributions import Bernoulli, Distribution
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ortlab._base.torch_internals import autograd
from ortlab._capture.kept_batch import generator_state, random_state

Container = dict | list | deque | set  # whose contents are put back in place


class Snapshot(AbstractContextManager["Snapshot"]):
    """A copy of a model's weights, buffers, gradients, modes and plain attributes, and of the random generators.

    `rewind` goes back to it with no gradients; the user's own stay aside until the `with` block ends.
    """

    def __init__(self, model: torch.nn.Module, outside: Iterable[Any] = ()) -> None:
        self.outside = list(outside)  # modules and tensors that the step was seen to use besides the model's
        self._seen: dict[int, Any] = {}
        self._undo: list[Callable[[], object]] = []
        self._gradients: dict[torch.Tensor, tuple[torch.Tensor | None, bool]] = {}
        self._keep((model, *self.outside))
        self._undo += random_state(model.parameters())
        self._undo.append(partial(Distribution.set_default_validate_args, _distributions_validate()))

    def __exit__(self, *_: object) -> None:
        try:
            self.rewind()
            for tensor, (gradient, _required) in self._gradients.items():
                tensor.grad = gradient
        except KeyboardInterrupt:  # an impatient second interrupt must not leave the job half done
            self.__exit__()
            raise

    def rewind(self) -> None:
        for undo in self._undo:
            undo()
        for tensor, (_, required) in self._gradients.items():
            tensor.requires_grad_(required)
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for tensor in self._gradients:
            tensor.grad = None

    def keep_optimizers(self) -> None:
        """Nothing leads from a model to its optimizer and scheduler, so all that are alive are looked up."""
        for found in gc.get_objects():
            if issubclass(type(found), torch.optim.Optimizer):
                for group in getattr(found, "param_groups", ()):
                    self._keep_container(group)
                    for parameter in group["params"]:
                        self._keep_gradient(parameter)
            elif issubclass(type(found), LRScheduler | torch.amp.GradScaler):
                self._keep(vars(found))

    @contextmanager
    def taking_in_others(self) -> Iterator[None]:
        """Takes in each further module and optimizer just before the step first uses it."""
        with (
            register_module_forward_pre_hook(lambda module, _: self._take_in(module)),
            register_optimizer_step_pre_hook(lambda optimizer, *_: self._keep(vars(optimizer))),
        ):
            yield

    def keep_leaves(self, roots: Iterable[torch.Tensor]) -> None:
        """Takes in the gradient of every tensor that a backward from `roots` would reach."""
        for node in autograd.nodes_behind(roots):
            if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
                self._take_in(leaf)

    def _take_in(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        known = len(self._gradients)
        self.outside.append(value)
        self._keep(value)
        for tensor in islice(self._gradients, known, None):
            tensor.grad = None

    def _keep(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            self._keep_gradient(value)
            if value.layout == torch.strided and not value.is_meta:
                self._undo.append(partial(_put_back, value, value.data, value.detach().clone()))
        elif isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
            self._undo.append(partial(np.copyto, value, value.copy()))  # a mapped file may not fit into memory
        elif isinstance(value, torch.nn.Module):
            self._keep(vars(value))
        elif isinstance(value, Container | tuple):
            if not isinstance(value, tuple):
                self._keep_container(value)
            for child in value.values() if isinstance(value, dict) else value:
                self._keep(child)
        else:
            self._undo += generator_state(value)

    def _keep_container(self, container: Container) -> None:
        # Prepended, so that where a container is kept twice its older contents win.
        self._undo.insert(0, partial(_refill, container, _flat(container)))

    def _keep_gradient(self, tensor: torch.Tensor) -> None:
        if tensor.is_leaf and tensor not in self._gradients:
            self._gradients[tensor] = tensor.grad, tensor.requires_grad


def _distributions_validate() -> bool:
    """torch.compile switches this off for the whole process, and it has no getter."""
    try:
        Bernoulli(torch.from_numpy(np.array(2.0)))
    except ValueError:
        return True
    return False


def _put_back(tensor: torch.Tensor, data: torch.Tensor, values: torch.Tensor) -> None:
    # Going through `.data` leaves the version alone, so a backward that the user has pending still runs.
    if not torch.equal(data, values):
        data.copy_(values)
    if tensor.data_ptr() != data.data_ptr():
        tensor.data = data


def _flat(container: Container) -> list[Any]:
    """A dict gives its keys and values in turn."""
    return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)


def _refill(container: Container, contents: list[Any]) -> None:
    if list(map(id, _flat(container))) == list(map(id, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
