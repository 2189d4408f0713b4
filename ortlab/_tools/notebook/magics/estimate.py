"""`%ort_estimate`."""

from IPython.core.error import UsageError
from IPython.core.magic import line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments
from IPython.display import display

import ortlab
from ortlab._tools.notebook import parsing

from .base import MODEL_OR_CALL, OrtMagics, one_line_errors, require_variable_name


@magics_class
class EstimateMagics(OrtMagics):
    """The magic that says what fits."""

    @line_magic
    @no_var_expand
    @magic_arguments()
    @argument("--within", metavar="SIZE", help="the memory that the process may use, such as 4GB")
    @argument("--optimizer", metavar="NAME", help="your optimizer, or a class of torch.optim such as AdamW")
    @argument("-v", metavar="NAME", help="keep the estimate in this variable")
    @MODEL_OR_CALL
    def ort_estimate(self, line: str) -> None:
        """Predict a training step's peak memory at any batch and length, and say what fits. The call is not run.

        Examples:
            %ort_estimate model(**batch) --within 4GB --optimizer optimizer
            %ort_estimate model(x, y) --optimizer AdamW -v estimate
        """
        flags, notebook = self._parse(self.ort_estimate, line), self.shell.user_ns
        require_variable_name(flags.v)
        target = parsing.find_target(flags.model, notebook)
        if target.function not in (None, target.model) and target.function.__name__ != "forward":
            raise UsageError(f"an estimate takes a call of the model itself, such as {target.name}(x), not of a method")
        optimizer = flags.optimizer
        if optimizer and (optimizer in notebook or not optimizer.isidentifier()):
            optimizer = parsing.evaluate(optimizer, notebook)
        with one_line_errors():
            result = ortlab.estimate(target.model, target.args, target.kwargs, optimizer=optimizer, within=flags.within)
        if flags.v:
            notebook[flags.v] = result
        display(result)
