"""Work that Dynamo does for logs, for other compilers or the long way round. It is much of a first step."""

import copy
import functools
import traceback
from types import CodeType
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, ConstDictVariable
from torch._subclasses.fake_tensor import FakeTensor

from .patch import FUNCTION, MODULE, before, instead_of

_NO_STACK = traceback.StackSummary()


@instead_of(
    "symbolic_convert.get_funcname",
    "convert_frame.get_and_maybe_log_recompilation_reasons",
    "output_graph.OutputGraph.add_fqn_info_for_inlined_modules",
    "guards.GuardBuilder._set_guard_export_info",
    "guards.GuardManagerWrapper.populate_code_parts_for_debugging",
    test="test_sizes_settle",
)
def skip(plain: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """These serve only Dynamo's logs and torch.export."""
    return []


@before("guards.torch._guards.GuardsSet.add", test="test_sizes_settle")
def skip_stack_of_guard(self: Any, guard: Any, **options: Any) -> None:
    """Each guard would keep the user's stack for as long as its trace lives."""
    guard.user_stack = _NO_STACK


@instead_of("guards.get_verbose_code_parts", test="test_the_reason_is_in_plain_words")
def skip_hints(plain: Any, code: str | list[str], *args: Any, **kwargs: Any) -> list[str]:
    """Dynamo would format a traceback for every guard."""
    return code if isinstance(code, list) else [code]


@instead_of("variables.builder.wrap_to_fake_tensor_and_record", test="test_weights_tied_and_untied")
def fake_weight(plain: Any, value: Any, tx: Any, *, source: Any, **options: Any) -> Any:
    """Dynamo provides for symbolic sizes, views and shared memory, and most weights have none of these."""
    if type(value) is not torch.nn.Parameter or not _stands_alone(value):
        return plain(value, tx, source=source, **options)
    memory = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    fake = FakeTensor(tx.fake_mode, memory.requires_grad_(value.requires_grad), value.device)
    fake._is_param = True  # type: ignore[attr-defined]
    tx.output.input_source_to_sizes_strides[source] = {"size": value.size(), "stride": value.stride()}
    return fake


def _stands_alone(weight: torch.Tensor) -> bool:
    if weight.layout != torch.strided or weight.is_nested or weight.is_quantized or weight.is_inference():
        return False
    if not weight.is_cpu or weight.storage_offset() or weight.is_conj() or weight.is_neg():
        return False
    storage = weight.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # the tensor itself, and its storage's Python object


@instead_of(f"{MODULE}.var_getattr <2.14", f"{MODULE}.tp_getattro_impl >=2.14", test="test_hooks_come_and_go")
def skip_hook_options(plain: Any, self: Any, tx: Any, name: str) -> Any:
    """A module without hooks needs no guard on which of them take keyword arguments."""
    if name in ("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"):
        hooks = plain(self, tx, name.removesuffix("_with_kwargs"))
        if type(hooks) is ConstDictVariable and not hooks.items:
            return hooks
    return plain(self, tx, name)


@instead_of(f"{FUNCTION}.call_function", test="test_a_training_step")
def copy_constant(plain: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """An encoder-decoder of transformers copies its whole configuration in each call."""
    value = args[0].realize() if self.fn is copy.deepcopy and args else None
    is_atom = type(value) is ConstantVariable and type(value.value) in (int, float, bool, str, type(None))
    return value if is_atom else plain(self, tx, args, kwargs)


@instead_of("source.ChainedSource.get_value", test="test_sizes_settle")
def evaluate_source(
    plain: Any, self: Any, names: dict[str, Any], variables: Any, cache: dict[Any, Any], on_error: Any = None
) -> Any:
    """Dynamo would compile a string for each step to each value."""
    if on_error is not None:  # from torch 2.15
        return plain(self, names, variables, cache, on_error=on_error)
    if self not in cache:
        base = self.base.get_value(names, variables, cache)
        cache[self] = eval(_step(self._name_template), names, {"base": base, **variables})
    return cache[self]


@functools.lru_cache(4096)
def _step(template: str) -> CodeType:
    return compile(template.format("base"), "<ortlab>", "eval")
