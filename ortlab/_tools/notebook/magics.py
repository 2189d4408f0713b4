"""The `%ort_*` magics. Each parses its line, calls a public function and displays the result."""

import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_args

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments
from IPython.display import display

import ortlab
from ortlab._step.step import Stage

from . import parsing
from .parsing import Target

_MODEL = argument("model", help="the name of a model")
_MODEL_OR_CALL = argument("model", help="a name (its last call is used) or a call such as model(**batch)")


# `no_var_expand` keeps braces in an expression as they are; `_parse` expands {name} and $name in the other words.
@magics_class
class OrtMagics(Magics):
    shell: Any

    @line_magic
    @no_var_expand
    @magic_arguments()
    @argument("--recompute", default="off", metavar="SPEC", help="off, cheap, layers, a budget, or a list of plans")
    @argument("--fast", action="store_true", help="leave operators in PyTorch where that is faster")
    @argument("--strict", action="store_true", help="raise where tensor work would be left in PyTorch")
    @argument("--gradients", choices=("ort", "torch"), help="who derives the backward graph")
    @_MODEL
    def ort_wrap(self, line: str) -> None:
        """Run a model's forward and backward on ONNX Runtime. The name is rebound; the weights are shared.

        Examples:
            %ort_wrap model
            %ort_wrap model --recompute 50% --fast
        """
        flags = self._parse(self.ort_wrap, line)
        model = self._named_model(flags.model)
        with _one_line_errors():
            spec = parsing.read_spec([flags.recompute])
            wrapped = ortlab.wrap(
                model, recompute=spec, fast=flags.fast, strict=flags.strict, gradients=flags.gradients
            )
        self._rebind(flags.model, wrapped)
        print(_wrapped_message(flags.model, wrapped))

    @line_magic
    @no_var_expand
    @magic_arguments()
    @_MODEL
    def ort_unwrap(self, line: str) -> None:
        """Bind the name to the plain PyTorch model again. It keeps what it has learnt.

        Example:
            %ort_unwrap model
        """
        name = self._parse(self.ort_unwrap, line).model
        model = self._named_model(name)
        _require_wrapped(Target(name, model))
        self._rebind(name, ortlab.unwrap(model))
        print(f"{name} is plain PyTorch again, with the same weights.")

    @line_magic
    @no_var_expand
    @magic_arguments()
    @_MODEL_OR_CALL
    def ort_report(self, line: str) -> None:
        """Show where the last step ran, and why anything stayed in PyTorch.

        Examples:
            %ort_report model
            %ort_report model(x, y)
        """
        model = self._called_model(self._parse(self.ort_report, line).model)
        with _one_line_errors():
            display(ortlab.report(model))

    @line_magic
    @no_var_expand
    @magic_arguments()
    @argument("--depth", type=int, metavar="N", help="open the modules down to this level")
    @argument("--module", metavar="PATH", help="show this module only, such as blocks.0.mlp")
    @argument("--color", choices=("engine", "stash", "time"), default="engine", help="what the colours stand for")
    @argument("--netron", choices=get_args(Stage), metavar="STAGE", help="open Netron at a stage: %(choices)s")
    @argument("--save", metavar="FILE", help="also write an .svg, .png, .txt or .onnx file")
    @_MODEL_OR_CALL
    def ort_graph(self, line: str) -> None:
        """Draw the forward and backward graphs of one step.

        Examples:
            %ort_graph model
            %ort_graph model(**batch) --module blocks.0 --color stash
        """
        flags = self._parse(self.ort_graph, line)
        model = self._called_model(flags.model)
        with _one_line_errors():
            graph = ortlab.graph(model, depth=flags.depth, module=flags.module, color=flags.color)
            if flags.save:
                print(f"Wrote {graph.save(flags.save, stage=flags.netron or 'optimized')}")
            display(graph.netron(flags.netron) if flags.netron else graph)

    @line_magic
    @no_var_expand
    @magic_arguments()
    @argument("--save", metavar="FILE", help="write the choice as an ORTModule plan file")
    @_MODEL_OR_CALL
    @argument("spec", nargs="*", help="off, cheap, layers, a budget, a plan file, or plan names and module patterns")
    def ort_recompute(self, line: str) -> None:
        """List what can be rebuilt in backward instead of being kept, or choose it for the next call.

        Examples:
            %ort_recompute model
            %ort_recompute model 50%
            %ort_recompute model Gelu+ blocks.*.mlp
        """
        flags = self._parse(self.ort_recompute, line)
        model = self._called_model(flags.model)
        with _one_line_errors():
            table = ortlab.set_recompute(model, parsing.read_spec(flags.spec)) if flags.spec else ortlab.plans(model)
            if flags.save:
                table.save(flags.save)
                print(f"Wrote {flags.save}")
            display(table)

    @line_cell_magic
    @no_var_expand
    @magic_arguments()
    @argument("--loss", metavar="FUNCTION", help="turns the model's output into a scalar")
    @argument("--recompute", action="append", default=[], metavar="SPEC", help="ortlab under this spec; may repeat")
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
    @_MODEL_OR_CALL
    def ort_compare(self, line: str, cell: str | None = None) -> "ortlab.Comparison | None":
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
        flags = self._parse(self.ort_compare, line)
        if cell is not None and not flags.model.isidentifier():
            raise UsageError(f"%%ort_compare takes the name that the cell calls the model by, not {flags.model}")
        if flags.v and not flags.v.isidentifier():
            raise UsageError(f"-v takes a variable's name, not {flags.v}")
        target = parsing.find_target(flags.model, self.shell.user_ns)
        if target.function not in (None, target.model):
            raise UsageError(f"to compare a method, write the step in a cell under %%ort_compare {target.name}")
        settings = [{"recompute": parsing.read_spec([spec])} for spec in flags.recompute] + [
            {"fast": True}
        ] * flags.fast
        sweep = {axis: sizes for axis in ("batch", "length") if (sizes := getattr(flags, axis))}
        loss = parsing.evaluate(flags.loss, self.shell.user_ns) if flags.loss else None
        step = None if cell is None else self._cell_as_step(cell, target.name)
        with _one_line_errors():
            result = ortlab.compare(
                target.model,
                target.args,
                target.kwargs,
                loss=loss,
                step=step,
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
            self.shell.user_ns[flags.v] = result
        if not flags.q:
            display(result)
        return result if flags.o else None

    @line_magic
    @no_var_expand
    @magic_arguments()
    @argument("--loss", metavar="FUNCTION", help="turns the model's output into a scalar")
    @_MODEL_OR_CALL
    def ort_panel(self, line: str) -> None:
        """Open live controls for modes and recompute, with the graph and measured memory and time.

        Example:
            %ort_panel model(x, y)
        """
        flags = self._parse(self.ort_panel, line)
        loss = parsing.evaluate(flags.loss, self.shell.user_ns) if flags.loss else None
        model = self._called_model(flags.model)
        with _one_line_errors():
            display(ortlab.panel(model, loss=loss))

    @line_magic
    @magic_arguments()
    def ort_doctor(self, line: str) -> None:
        """Check the installation, and name the command that mends each problem.

        Example:
            %ort_doctor
        """
        self._parse(self.ort_doctor, line)
        print(ortlab.doctor())

    def _parse(self, magic: Any, line: str) -> Namespace:
        return parsing.parse_line(magic.parser, line, self.shell.var_expand)

    def _named_model(self, source: str) -> Any:
        if not parsing.is_assignable(source):
            raise UsageError(f"expected the name of a model, which will be rebound, not {source}")
        return parsing.find_target(source, self.shell.user_ns).model

    def _called_model(self, source: str) -> Any:
        target = parsing.find_target(source, self.shell.user_ns)
        _require_wrapped(target)
        target.run()
        return target.model

    def _rebind(self, name: str, model: Any) -> None:
        if name.isidentifier():
            self.shell.user_ns[name] = model
            return
        try:
            exec(f"{name} = __model", self.shell.user_ns, {"__model": model})
        except (AttributeError, TypeError) as error:
            raise UsageError(f"cannot rebind {name}: {error}") from None

    def _cell_as_step(self, cell: str, name: str) -> Callable[[Any], None]:
        source, notebook = self.shell.transform_cell(cell), self.shell.user_ns
        code, model = compile(source, self.shell.compile.cache(source), "exec"), notebook[name]

        def step(contender: Any) -> None:
            # The name is rebound in the notebook itself, so that functions which the cell calls see the contender too.
            # What the cell assigns goes to a copy.
            notebook[name] = contender
            try:
                exec(code, dict(notebook))
            finally:
                notebook[name] = model

        return step


def _wrapped_message(name: str, model: Any) -> str:
    from ortlab._engine.fitness import misfit_of

    misfit, way_back = misfit_of(model), f"To go back: %ort_unwrap {name}"
    if misfit is None:
        return f"{name} now runs on ONNX Runtime, with the same weights. {way_back}"
    place = "PyTorch will run it, not" if misfit.share == 1 else "only a part of it will run on"
    return f"{name} is wrapped, but {place} ONNX Runtime. {misfit} {way_back}"


def _require_wrapped(target: Target) -> None:
    with _one_line_errors():  # there may be no runtime to import
        from ortlab._capture.state import is_wrapped

    if not is_wrapped(target.model):
        raise UsageError(f"{target.name} is not wrapped; run %ort_wrap {target.name} first")


@contextmanager
def _one_line_errors() -> Iterator[None]:
    """For what ortlab itself refuses. An error from the user's own model or step keeps its traceback."""
    try:
        yield
    except (ortlab.OrtlabError, OSError) as error:
        raise UsageError(str(error)) from None
    except (TypeError, ValueError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith("ortlab."):
            raise UsageError(str(error)) from None
        raise
