"""Every patch of Dynamo, in the order in which they are applied. Of two on one target, the later runs first."""

import contextlib
import functools
import pkgutil
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from packaging.specifiers import SpecifierSet
from torch._dynamo import exc

from ortlab._base.attributes import replaced
from ortlab._base.folders import OWN_FOLDER

from . import adjustments, breaks, definition_guards, savings, value_guards
from .shared import PatchState, running_conversions


class Patch(NamedTuple):
    """One way in which our tracing differs from torch.compile's."""

    replacement: Callable[..., Any]
    targets: dict[str, str]  # names below `torch._dynamo`, each with the releases of torch in which it is patched
    reason: str
    test: str  # a test that fails without the patch; for one that only saves time, a test that runs it


ALL = ">=2.11"
_OBJECT = "variables.user_defined.UserDefinedObjectVariable"
_CLASS = "variables.user_defined.UserDefinedClassVariable"
_MODULE = "variables.nn_module.UnspecializedNNModuleVariable"
_FUNCTION = "variables.functions.UserFunctionVariable"
_DICT = "variables.dicts.ConstDictVariable"
_TRANSLATOR = "symbolic_convert.InstructionTranslatorBase"
_WRAP = "variables.builder.VariableBuilder._wrap"
_FINISH_GRAPH = "output_graph.OutputGraph.compile_subgraph"
_FINISH_GUARDS = "guards.CheckFunctionManager.compile_check_fn"

PATCHES = (
    # Breaks at which capture steps in.
    Patch(
        breaks.report_break,
        {_FINISH_GRAPH: ALL},
        "The report names each graph break, and a loop that holds one is split.",
        "test_an_operator_has_its_line_and_reason",
    ),
    Patch(
        breaks.at_opaque_or_breaking_call,
        {"symbolic_convert.InliningInstructionTranslator.check_inlineable": ALL},
        "A transform must see PyTorch's own operators, and a known break need not be found again by each caller.",
        "test_a_break_is_named",
    ),
    Patch(
        breaks.at_apply,
        {"variables.misc.AutogradFunctionVariable.call_method": ALL},
        "A custom Function runs its own Python, as a PythonOp, also if it is marked allow_in_graph.",
        "test_a_function_that_is_allowed_in_graphs",
    ),
    Patch(
        breaks.at_checkpoint,
        {"variables.builder.is_utils_checkpoint": ALL},
        "PyTorch's own checkpoint runs, and the layers within it are captured.",
        "test_a_refusal_names_the_module_the_line_and_a_way_out",
    ),
    Patch(
        breaks.at_hook,
        {"variables.tensor.TensorVariable._method_register_hook": ALL},
        "A tensor's hook is Python that backward must run.",
        "test_a_break_is_named",
    ),
    Patch(
        breaks.at_higher_order,
        {
            "variables.higher_order_ops.TorchHigherOrderOperatorVariable.make": ALL,
            "variables.ctx_manager.DualLevelContextManager.enter": ALL,
        },
        "The engine reads no graph within a graph, and no dual tensor.",
        "test_filling",
    ),
    Patch(
        breaks.at_long_loop,
        {f"{_TRANSLATOR}.update_block_stack": ALL},
        "Unrolled, a long loop over the same weights would take minutes to trace.",
        "test_only_a_short_loop_is_unrolled",
    ),
    Patch(
        breaks.at_piled_up_hooks,
        {f"{_MODULE}.call_function": ALL},
        "Each gradient_checkpointing_enable() adds a hook, and DPOTrainer calls that in every step.",
        "test_hooks_that_pile_up_cause_one_trace",
    ),
    # Breaks where a trace would not do what Python does.
    Patch(
        breaks.at_lazy_module,
        {"variables.nn_module.initialize_lazy_module": ALL},
        "Dynamo would create the weights while tracing, and then turn the random generator back.",
        "test_lazy_layers_draw_the_same_weights",
    ),
    Patch(
        breaks.at_inference_mode,
        {"variables.ctx_manager.InferenceModeVariable.enter": ALL},
        "A graph that fails would leave the mode on, and only the object that entered it can leave it.",
        "test_an_error_within_a_mode_leaves_none_on",
    ),
    Patch(
        breaks.at_cached_function,
        {"variables.functions.WrapperUserFunctionVariable.call_function": ALL},
        "Dynamo ignores lru_cache, and would compute a cached value, such as a random tensor, again in every call.",
        "test_a_cached_tensor_is_drawn_once",
    ),
    Patch(
        breaks.at_random_generator,
        {"variables.misc.RandomVariable.call_method": ALL, "variables.misc.RandomClassVariable.call_function": ALL},
        "Dynamo would repeat the draws of a random.Random for ever.",
        "test_state_that_forward_changes",
    ),
    Patch(
        breaks.at_rounded_size,
        {"variables.builtin.BuiltinVariable.call_round": ALL},
        "Rounding a symbolic size ignores the digits.",
        "test_python_on_a_changing_size",
    ),
    Patch(
        breaks.at_reordering,
        {"variables.user_defined.OrderedDictVariable.call_method": ">=2.13", f"{_DICT}.call_method": "<2.13"},
        "Dynamo loses an OrderedDict's move_to_end.",
        "test_state_that_forward_changes",
    ),
    Patch(
        breaks.at_changed_class,
        {"side_effects.SideEffects.store_attr": ALL},
        "After a change to a class, its instances and subclasses would still see the old value.",
        "test_a_class_that_forward_changes",
    ),
    Patch(
        breaks.leave_generator_to_python,
        {_WRAP: ">=2.15"},
        "Dynamo would run a copy of a generator that has not started, and never advance the real one.",
        "test_a_generator_that_has_not_started",
    ),
    Patch(
        breaks.refuse_unfinished_generator,
        {"variables.functions.LocalGeneratorObjectVariable.reconstruct": ALL},
        "To hand a generator over to Python, Dynamo would run it to its end.",
        "test_a_generator_that_outlives_a_graph",
    ),
    Patch(
        breaks.at_operator,
        {"output_graph.SubgraphTracer.create_proxy": ALL},
        "A graph runs outside the user's `try`, and cannot assign to `.data`.",
        "test_errors_of_operators_reach_the_users_handlers",
    ),
    Patch(
        breaks.at_write_through_data,
        {"utils.run_node": ALL},
        "Autograd must not count a write through `.data`, and backward must see its result.",
        "test_state_that_forward_changes",
    ),
    Patch(
        breaks.at_subclass_of_constant,
        {f"{_OBJECT}.call_method": "<2.13"},
        "Dynamo would compare a subclass of a string or a number by its identity.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    # Guards on functions, classes and attributes.
    Patch(
        definition_guards.note_class,
        {f"{_OBJECT}.__init__": ALL, f"{_CLASS}.__init__": ALL},
        "Finds the classes whose members are guarded.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    Patch(
        definition_guards.note_inputs,
        {"output_graph.OutputGraph.call_user_compiler": ALL},
        "A class's member that the graph takes as an input may change freely.",
        "test_a_tensor_of_a_class_is_an_input",
    ),
    Patch(
        definition_guards.guard_class_members,
        {_FINISH_GUARDS: ALL},
        "Methods are patched, also those of torch, and those that are reached through super() or a new object.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    Patch(
        definition_guards.guard_code,
        {f"{_FUNCTION}.bind_args": ALL},
        "A reload changes a function's code in place. Without a source, its closure is taken for a constant.",
        "test_a_local_class_changes_its_closure",
    ),
    Patch(
        definition_guards.read_signature_afresh,
        {"variables.functions._get_spec": ALL},
        "A reload changes a function's parameters in place.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    Patch(
        definition_guards.guard_member_of_super,
        {"variables.misc.SuperVariable._resolved_getattr_and_source": ALL},
        "What super() finds for a new object has no source, so a list there would be taken for a constant.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    Patch(
        definition_guards.guard_against_shadow,
        {f"{_OBJECT}.generic_getattr": ">=2.13", f"{_OBJECT}.var_getattr": "<2.13"},
        "A layer or a method is hidden by an attribute of the same name that comes later.",
        "test_an_attribute_that_shadows_a_layer",
    ),
    Patch(
        definition_guards.guard_key_of_vars,
        {"variables.dicts.SideEffectsProxyDict.__contains__": ">=2.12"},
        "Dynamo does not guard whether vars(obj) has a name.",
        "test_an_attribute_that_comes_and_goes_in_vars",
    ),
    Patch(
        definition_guards.guard_name_in_vars,
        {f"{_OBJECT}.has_key_in_generic_dict": "<2.12", f"{_CLASS}.has_key_in_generic_dict": "<2.12"},
        "The same, where an older release looks.",
        "test_an_attribute_that_comes_and_goes_in_vars",
    ),
    Patch(
        definition_guards.guard_all_vars,
        {"variables.dicts.SideEffectsProxyDict.__iter__": ">=2.12"},
        "Nor does it guard all the names, when they are listed.",
        "test_an_attribute_that_comes_and_goes_in_vars",
    ),
    Patch(
        definition_guards.guard_identity,
        {_WRAP: ALL},
        "Dynamo does not guard Tensor.relu and its like, an object(), a class in a closure, or a deque's maxlen.",
        "test_an_activation_that_is_a_method_of_tensors",
    ),
    Patch(
        definition_guards.guard_attribute_of_function_or_module,
        {f"{_FUNCTION}.call_obj_hasattr": ALL, "variables.misc.PythonModuleVariable.call_obj_hasattr": ALL},
        "A function or a Python module may gain an attribute.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    Patch(
        definition_guards.guard_against_new_global,
        {f"{_TRANSLATOR}.load_builtin_from_argval": ALL},
        "A later cell may define its own `round` or `sum`.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    Patch(
        definition_guards.read_own_globals,
        {"symbolic_convert.InliningInstructionTranslator.get_globals_source_and_value": ALL},
        "Dynamo finds a function's globals by its module's name, which after %run names another module.",
        "test_a_function_reads_the_globals_of_its_own_script",
    ),
    Patch(
        definition_guards.guard_environment,
        {"symbolic_convert.is_stdlib": ALL},
        "Dynamo takes the globals of the standard library for constants, os.environ among them.",
        "test_an_environment_variable",
    ),
    Patch(
        definition_guards.guard_global_hooks,
        {f"{_MODULE}.call_function": ALL},
        "Dynamo would not notice the first global hook.",
        "test_a_global_hook",
    ),
    # Guards on data.
    Patch(
        value_guards.guard_exact_constant,
        {"guards.Guard.create": ALL},
        "Dynamo compares constants with ==, for which (2,) is (2.0,) and 0.0 is -0.0.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    Patch(
        value_guards.guard_same_objects,
        {"variables.builder.make_dupe_guard": ALL},
        "An argument that once was a global would take that global's place for ever.",
        "test_an_argument_that_once_was_a_global",
    ),
    Patch(
        value_guards.guard_separate_objects,
        {_FINISH_GUARDS: ALL},
        "Two layers or lists may be tied later, which `is` and every change to either would show.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    Patch(
        value_guards.guard_missing_key,
        {f"{_DICT}.getitem_const_raise_exception_if_absent": ALL},
        "A key whose KeyError was caught may be there later.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    Patch(
        value_guards.guard_default_factory,
        {_WRAP: ALL},
        "Dynamo never runs its guards on the attributes of a dict, such as a defaultdict's factory.",
        "test_the_factory_of_a_defaultdict",
    ),
    Patch(
        value_guards.guard_key,
        {f"{_DICT}.install_dict_contains_guard": ALL},
        "Dynamo checks a key's presence only if the key is a literal.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    Patch(
        value_guards.skip_key_of_set,
        {"variables.dicts.SetVariable.install_dict_contains_guard": "<2.12"},
        "A set is guarded as a whole. It is a kind of dict here, and the patch before would fail on it.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    Patch(
        value_guards.guard_membership,
        {"variables.lists.iter_contains": ALL, "utils.iter_contains": ALL},
        "In `8 in x.shape`, Dynamo would pass over the sizes that are symbolic.",
        "test_python_on_a_changing_size",
    ),
    Patch(
        value_guards.guard_keys,
        {"side_effects.SideEffects.mutation": ALL},
        "Dynamo repeats a `pop` by refilling the dict with the keys that it saw, in the order that it saw.",
        "test_a_dict_keeps_the_keys_that_were_not_popped",
    ),
    Patch(
        value_guards.guard_order_of_keys,
        {f"{_DICT}.unpack_var_sequence": ALL},
        "Listing a dict shows the order of its keys.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    Patch(
        value_guards.guard_copied_dicts,
        {f"{_DICT}.call_method": ALL, "variables.lists.ListVariable.call_method": ALL},
        "A copy has no source, so the dict that it is made from must be guarded at once.",
        "test_keyword_arguments_in_another_order",
    ),
    Patch(
        value_guards.guard_ordered_dict,
        {
            "guards.GuardBuilder.guard_on_dict_keys_and_order": ALL,
            "guards.GuardBuilder.guard_on_dict_keys_and_ignore_order": ALL,
        },
        "Dynamo checks the order in which an OrderedDict was filled, which move_to_end does not change.",
        "test_a_later_cell_changes_what_the_model_reads",
    ),
    Patch(
        value_guards.guard_against_nested,
        {"guards.Guard.create": ALL},
        "Dynamo's check of a tensor aborts the process when it meets a nested one, so ours goes first.",
        "test_a_nested_tensor_within_an_argument",
    ),
    Patch(
        value_guards.note_version,
        {"output_graph.SubgraphTracer.create_graph_input": ALL},
        "Finds the inputs that a graph writes to.",
        "test_an_input_becomes_a_view_of_a_buffer_that_is_written",
    ),
    Patch(
        value_guards.guard_shared_memory,
        {"output_graph.OutputGraph.call_user_compiler": ALL},
        "A graph that writes to an input holds only while the same inputs share their memory.",
        "test_an_input_becomes_a_view_of_a_buffer_that_is_written",
    ),
    # What is traced differently.
    Patch(
        adjustments.note_side_effects,
        {_FINISH_GRAPH: ALL},
        "Side effects follow the graph, so if that fails they must be made up for.",
        "test_a_failing_graph_leaves_what_python_leaves",
    ),
    Patch(
        adjustments.defer_logging,
        {"variables.misc.LoggingLoggerVariable.call_method": ALL},
        "A fixed message is logged after the graph. A break would cost a trace for each enclosing frame.",
        "test_a_fixed_log_message_breaks_no_graph",
    ),
    Patch(
        adjustments.follow_eager_path,
        {"variables.torch.TorchInGraphFunctionVariable.call_function": ALL},
        "Code that hears that it is traced may give other results. nn.TransformerEncoder does, at padded positions.",
        "test_inference_of_an_encoder_with_padding",
    ),
    Patch(
        adjustments.unfuse_attention,
        {f"{_FUNCTION}.call_function": ALL},
        "In inference a whole transformer layer of torch.nn would be one operator, which only PyTorch has.",
        "test_inference_of_an_encoder_layer",
    ),
    Patch(
        adjustments.settle_problem_type,
        {"side_effects.SideEffects.store_attr": ALL},
        "A classifier of transformers sets this in its first call, and then does what every later call does.",
        "test_a_classifier_is_traced_once",
    ),
    Patch(
        adjustments.guard_settled_values,
        {"guards.CheckFunctionManager.__init__": ALL},
        "Guards take their values from the objects, which must hold for a moment what the call will set.",
        "test_a_classifier_is_traced_once",
    ),
    Patch(
        adjustments.keep_context_var_in_graph,
        {_FINISH_GRAPH: ALL},
        "In a trace, transformers collects hidden states in a global, which no other thread must find set.",
        "test_threads_get_their_own_hidden_states",
    ),
    Patch(
        adjustments.read_context_var,
        {f"{_TRANSLATOR}.inline_user_function_return": ALL},
        "Outside a trace it collects them in a ContextVar, at which every block would break its graph.",
        "test_threads_get_their_own_hidden_states",
    ),
    Patch(
        adjustments.hide_tracing_from_other_threads,
        {"convert_frame.torch.compiler._compile_session_context": ">=2.13"},
        "is_compiling() would be true in every thread, where libraries would then give up their locks.",
        "test_other_threads_are_heard_during_a_trace",
    ),
    Patch(
        adjustments.allow_new_method_object,
        {"variables.functions.SkipFunctionVariable.create_with_source": "<2.13"},
        "A break may come between `output.index_add` and its call, and each call has another such object.",
        "test_experts_whose_shapes_change_at_every_step",
    ),
    Patch(
        adjustments.clean_up_if_there,
        {"utils.CleanupHook.create": ALL},
        "Dynamo would print an error on deleting one of its globals as Python exits or, before 2.14, after %reset.",
        "test_a_reset_notebook_stays_silent",
    ),
    Patch(
        adjustments.correct_example,
        {"utils.run_node": ALL},
        "Fake tensors have other strides than some kernels give, and the operators that follow rely on them.",
        "test_what_follows_a_batch_norm_sees_its_real_strides",
    ),
    Patch(
        adjustments.note_branch,
        {"variables.tensor.SymNodeVariable.evaluate_expr": ALL},
        "An export must know of a branch such as `size == 1`, which Dynamo decides without a guard.",
        "test_a_branch_on_sizes_is_announced_and_the_file_refuses_its_other_side",
    ),
    Patch(
        adjustments.locate_node,
        {"output_graph.SubgraphTracer.create_node": ALL},
        "Each node is shown with the user's line.",
        "test_the_switch_raises_with_the_traceback",
    ),
    Patch(
        adjustments.allow_interrupt,
        {f"{_TRANSLATOR}.starts_line": ALL, "guards.Guard.create": ALL},
        "Tracing and the making of guards take seconds, and can safely be given up at these points.",
        "test_a_trace_is_given_up_at_once",
    ),
    # Savings of time.
    Patch(
        savings.skip,
        {
            "convert_frame.get_and_maybe_log_recompilation_reasons": ALL,
            "output_graph.OutputGraph.add_fqn_info_for_inlined_modules": ALL,
            "guards.GuardBuilder._set_guard_export_info": ALL,
            "guards.GuardManagerWrapper.populate_code_parts_for_debugging": ALL,
        },
        "These serve only Dynamo's logs and torch.export.",
        "test_sizes_settle",
    ),
    Patch(
        savings.skip_function_name,
        {"symbolic_convert.get_funcname": ALL},
        "Dynamo would tokenize every source file.",
        "test_sizes_settle",
    ),
    Patch(
        savings.skip_hints,
        {"guards.get_verbose_code_parts": ALL},
        "Dynamo would format a traceback for every guard.",
        "test_the_reason_is_in_plain_words",
    ),
    Patch(
        savings.fake_weight,
        {"variables.builder.wrap_to_fake_tensor_and_record": ALL},
        "Dynamo provides for symbolic sizes, views and shared memory, and most weights have none of these.",
        "test_weights_tied_and_untied",
    ),
    Patch(
        savings.skip_hook_options,
        {f"{_MODULE}.var_getattr": "<2.14", f"{_MODULE}.tp_getattro_impl": ">=2.14"},
        "A module without hooks needs no guard on which of them take keyword arguments.",
        "test_hooks_come_and_go",
    ),
    Patch(
        savings.copy_constant,
        {f"{_FUNCTION}.call_function": ALL},
        "An encoder-decoder of transformers copies its whole configuration in each call.",
        "test_a_training_step",
    ),
    Patch(
        savings.evaluate_source,
        {"source.ChainedSource.get_value": ALL},
        "Dynamo would compile a string for each step to each value.",
        "test_sizes_settle",
    ),
)


def check_targets() -> None:
    """Raises if this version of torch has moved one."""
    for owner, name, _ in in_this_release():
        getattr(owner, name)


@contextlib.contextmanager
def patched(state: PatchState) -> Iterator[None]:
    """For one conversion, under Dynamo's lock."""
    with contextlib.ExitStack() as stack:
        running_conversions.append(state)
        stack.callback(running_conversions.pop)
        for owner, name, replacement in in_this_release():
            stack.enter_context(replaced(owner, name, _around(getattr(owner, name), replacement, state)))
        yield


@functools.cache
def in_this_release() -> list[tuple[object, str, Callable[..., Any]]]:
    """The owner and the name of each target, with its replacement."""
    found = []
    for patch in PATCHES:
        for target, releases in patch.targets.items():
            if ".".join(torch.__version__.split(".")[:2]) in SpecifierSet(releases):
                path, _, name = target.rpartition(".")
                found.append((pkgutil.resolve_name(f"torch._dynamo.{path}"), name, patch.replacement))
    return found


def _around(plain: Callable[..., Any], replacement: Callable[..., Any], state: PatchState) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:  # unlike a partial, this binds as a method
        try:
            return replacement(plain, *args, **kwargs)
        except exc.TorchDynamoException:
            raise
        except Exception as error:
            *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
            if innermost.f_code.co_filename.startswith(OWN_FOLDER) and not isinstance(error, RecursionError):
                state.faults.append(error)
            raise

    return call
