"""Rewrites a function whose loop holds a graph break, so that the statements around the break can still be traced.

Dynamo cannot resume within a loop, and would leave the whole function to Python. Here each run of straight-line
statements becomes an inner function, which is traced by itself, and only the control flow is left.
"""

import __future__

import ast
import dis
import itertools
import linecache
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

PART_PREFIX = "part_of_"
_ITEM = "item_to_append_"
_STRAIGHT = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.If, ast.With, ast.Assert, ast.Raise, ast.Pass)
_UNSUPPORTED = (ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom, ast.Await)
_READS_THE_FRAME = {"locals", "vars", "dir", "eval", "exec", "breakpoint", "set_trace", "currentframe", "_getframe"}
_TENSOR_WORK = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.AugAssign, ast.Attribute)
_CLOSURES = (ast.Lambda, ast.FunctionDef, ast.GeneratorExp)


def split_at_loops(code: CodeType, module_globals: dict[str, Any]) -> CodeType | None:
    """Equivalent code; None if there is no loop, or no source that compiles to `code`."""
    if _READS_THE_FRAME & set(code.co_names) or not any("BACKWARD" in op.opname for op in dis.get_instructions(code)):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # the user saw the compiler's when the file was imported
            return _split_source("".join(linecache.getlines(code.co_filename, module_globals)), code)
    except SyntaxError:
        return None


def _split_source(source: str, code: CodeType) -> CodeType | None:
    tree = ast.parse(source)
    for top in tree.body:
        function = next((node for node in ast.walk(top) if _defines(node, code)), None)
        if not isinstance(function, ast.FunctionDef):
            continue
        if _holds([function], _UNSUPPORTED) or not _holds([function], (ast.For, ast.While)):
            return None
        for unit in tree, ast.Module([top], []):  # a notebook compiles each statement of a cell by itself
            if _compile(unit, code) == code and _Splitter(function).split():
                split = _compile(ast.fix_missing_locations(unit), code)
                return split if split and _can_replace(split, code) else None
    return None


def _defines(node: ast.AST, code: CodeType) -> bool:
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        return False
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)]) == code.co_firstlineno


def _compile(unit: ast.Module, like: CodeType) -> CodeType | None:
    flags = like.co_flags & __future__.annotations.compiler_flag
    pending = [compile(unit, like.co_filename, "exec", flags, dont_inherit=True)]
    while pending:
        code = pending.pop()
        if (code.co_qualname, code.co_firstlineno) == (like.co_qualname, like.co_firstlineno):
            return code
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return None


def _can_replace(split: CodeType, code: CodeType) -> bool:
    """The interpreter copies the old frame's slots into the new one."""
    return split.co_freevars == code.co_freevars and len(split.co_cellvars) >= len(code.co_cellvars)


def _walk(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return itertools.chain.from_iterable(map(ast.walk, roots))


def _holds(roots: Iterable[ast.AST], kinds: tuple[type, ...]) -> bool:
    return any(isinstance(node, kinds) for node in _walk(roots))


def _names(roots: Iterable[ast.AST], context: type = ast.expr_context) -> Counter[str]:
    return Counter(node.id for node in _walk(roots) if isinstance(node, ast.Name) and isinstance(node.ctx, context))


def _is_straight(statement: ast.stmt) -> bool:
    """Whether it can move into an inner function: it holds no loop, `try` or jump, but it may be a `return`."""
    inner = (node for node in ast.walk(statement) if isinstance(node, ast.stmt) and node is not statement)
    is_simple = isinstance(statement, (*_STRAIGHT, ast.Return)) and all(isinstance(node, _STRAIGHT) for node in inner)
    return is_simple and "super" not in _names([statement]) and not _appending_call(statement)


def _appending_call(statement: ast.stmt) -> ast.Call | None:
    """The call in a statement of the form `name.append(item)`."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(), "append"), [item], []) as call):
            return None if _holds([item], (ast.Starred, ast.NamedExpr)) else call
    return None


def _suppresses(statement: ast.stmt) -> bool:
    """Like a `try`, this stays whole: a part that fails would lose the assignments that it had made."""
    return isinstance(statement, ast.With) and any("suppress" in ast.unparse(item) for item in statement.items)


class _Splitter:
    """Rewrites the source of one function into parts that can be traced one by one."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self._function = function
        self._name = PART_PREFIX + function.name
        self._mentions = _names(function.body)
        self._arguments = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        self._captured = _names(node for node in _walk(function.body) if isinstance(node, _CLOSURES))
        self._shared: set[str] = set()
        self._parts = 0

    def split(self) -> bool:
        body = self._split_block(self._function.body)
        declarations = [ast.parse(f"{name}: object").body[0] for name in sorted(self._shared - self._arguments)]
        self._function.body = declarations + body  # an annotation makes a name local, and binds nothing
        return self._parts > 0

    def _split_block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        block: list[ast.stmt] = []
        statements = [each for statement in statements for each in self._with_append_apart(statement)]
        for is_straight, group in itertools.groupby(statements, _is_straight):
            run = list(group)
            if is_straight:
                block += self._part(run) if _holds(run, _TENSOR_WORK) else run
                continue
            for statement in run:
                if isinstance(statement, ast.For | ast.While | ast.If | ast.With) and not _suppresses(statement):
                    statement.body = self._split_block(statement.body)
                if isinstance(statement, ast.For | ast.While | ast.If):
                    statement.orelse = self._split_block(statement.orelse)
            block += run
        return block

    def _with_append_apart(self, statement: ast.stmt) -> list[ast.stmt]:
        """A part that appends to a list would be traced again for each length of the list."""
        if not (call := _appending_call(statement)) or isinstance(call.args[0], ast.Name):
            return [statement]
        assignment = ast.Assign([ast.Name(_ITEM, ast.Store())], call.args[0], lineno=statement.lineno)
        call.args[0] = ast.copy_location(ast.Name(_ITEM, ast.Load()), call.args[0])
        self._mentions[_ITEM] += 2  # it is assigned once, and read once
        return [ast.copy_location(assignment, statement), statement]

    def _part(self, run: list[ast.stmt]) -> list[ast.stmt]:
        """The definition of an inner function that holds these statements, and its call."""
        loop_variables = _names(node.target for node in _walk(run) if isinstance(node, ast.comprehension))
        shared = sorted(name for name in _names(run, ast.Store) - loop_variables if not self._is_private(name, run))
        self._shared.update(shared)
        self._parts += 1
        for node in _walk(run):
            if isinstance(node, ast.AnnAssign):
                node.simple = 0  # or the name could not be nonlocal
        verb = "return " if _holds(run, (ast.Return,)) else ""
        declaration = f"nonlocal {', '.join(shared)}" if shared else "pass"
        statements = ast.parse(f"def {self._name}(): {declaration}\n{verb}{self._name}()").body
        for node in _walk(statements):
            ast.copy_location(node, run[0])
        statements[0].body += run  # type: ignore[attr-defined]
        return statements

    def _is_private(self, name: str, run: list[ast.stmt]) -> bool:
        """Whether only this part uses the name. It then stays local, and need not be an output of the graph."""
        if name in self._arguments or name in self._captured or _names(run)[name] < self._mentions[name]:
            return False
        first = next(statement for statement in run if name in _names([statement]))
        return isinstance(first, ast.Assign) and name not in _names([first], ast.Load)
