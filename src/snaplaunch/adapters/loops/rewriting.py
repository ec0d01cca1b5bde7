"""Rewrite the loops that train, so that each reports its turns. No file or line number changes.

    for x in ITEMS:         with S.loop(SITE, SCRATCH):
        ...                     for x in S.over(ITEMS): ...

    while TEST:             with S.loop(SITE, SCRATCH):
        ...                     while S.goes_on(S.turn() and TEST): ...

    if TEST:                if S.branch(SITE, TEST):     where it decides the way to such a loop
    return X                return S.returns(X)          inside one, which is then followed by
                            if S.has_returned(): return S.returned()

S is the module `following`, under the name `RUNTIME` among the built-ins. SCRATCH names the
variables that need no saving. A SITE has no line number, so a fork finds it in an edited file.
"""

import ast
import os
import re
from collections import Counter
from collections.abc import Collection
from types import CodeType

from snaplaunch.adapters.loops.finding import OPTIMIZER_STEP, TRAINING_CALLS
from snaplaunch.adapters.loops.liveness import SCOPES, scratch_names, within

RUNTIME = "__snaplaunch__"
_JUMPS = (ast.Break, ast.Continue, ast.Return)
_OF_TRAINING = re.compile(r"(?i)epoch")  # in a loop's header, for a step that a library takes
_COMPILERS = re.compile(r"\b(compile|jit)\b")


def may_train(code: CodeType, names: Collection[str]) -> bool:
    """Whether a module is worth parsing."""
    used = (*code.co_names, *code.co_varnames, *code.co_freevars)
    if any(name in names or name == "step" or _OF_TRAINING.search(name) for name in used):
        return True
    return any(may_train(inner, names) for inner in code.co_consts if isinstance(inner, CodeType))


def rewritten(source: bytes | str, path: str, names: Collection[str]) -> CodeType | None:
    """Compile a module in which `names` are the functions that train, or None if no loop does."""
    tree = ast.parse(source, path)
    rewriter = _Rewriter(tree, os.path.basename(path), names)
    for scope in [
        node for node in ast.walk(tree) if isinstance(node, ast.Module | ast.FunctionDef)
    ]:
        rewriter.rewrite(scope)
    if not rewriter.has_loops:
        return None
    return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


def _call(name: str, place: ast.AST, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), place)


def _name_of(node: ast.expr) -> str:
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, file: str, names: Collection[str]) -> None:
        self._file, self._names = file, names
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
        self._compiled = {_name_of(c.args[0]) for c in calls if _COMPILERS.match(_name_of(c.func))}
        self.has_loops = False
        self._depth = 0  # of followed loops
        self._loops = Counter[str]()

    def rewrite(self, scope: ast.Module | ast.FunctionDef) -> None:
        self._is_function = isinstance(scope, ast.FunctionDef)
        function = f"of {scope.name} " if isinstance(scope, ast.FunctionDef) else ""
        self._scope = f"{function}in {self._file}"
        if isinstance(scope, ast.FunctionDef) and (
            scope.name in (*self._compiled, "forward")
            or any(_COMPILERS.search(ast.unparse(line)) for line in scope.decorator_list)
            or any(isinstance(node, ast.Yield | ast.YieldFrom) for node in within(scope))
        ):
            return
        if any(map(self._is_followed, within(scope))):
            self.has_loops = True
            self._scratch = scratch_names(scope, self._is_followed, self._may_save)
            self.generic_visit(scope)

    def _trains(self, node: ast.AST) -> bool:
        called = (inner.func for inner in within(node) if isinstance(inner, ast.Call))
        return any(
            _name_of(function) in self._names
            or (_name_of(function) == "step" and OPTIMIZER_STEP.search(ast.unparse(function)))
            for function in called
        )

    def _is_followed(self, node: ast.AST) -> bool:
        if isinstance(node, ast.For):
            return self._trains(node) or bool(_OF_TRAINING.search(ast.unparse(node.target)))
        return isinstance(node, ast.While) and self._trains(node)

    def _leads_on(self, node: ast.AST) -> bool:
        return self._trains(node) or any(map(self._is_followed, within(node)))

    def _may_save(self, node: ast.AST) -> bool:
        """Whether a node is or holds a followed loop, or calls a function that may have one."""
        nodes = (node, *within(node))
        called = {_name_of(inner.func) for inner in nodes if isinstance(inner, ast.Call)}
        own = called.intersection(self._names).difference(TRAINING_CALLS)
        return bool(own) or any(map(self._is_followed, nodes))

    def _loop_site(self) -> ast.expr:
        self._loops[self._scope] += 1
        return ast.Constant(f"loop {self._loops[self._scope]} {self._scope}")

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
        if isinstance(node, ast.For | ast.While) and self._is_followed(node):
            return self._loop(node)
        if isinstance(node, (*SCOPES, ast.expr)):
            return node
        if isinstance(node, ast.If) and (self._depth or self._is_function):
            if self._leads_on(node) or any(isinstance(part, _JUMPS) for part in within(node)):
                site = ast.Constant(f"if {ast.unparse(node.test)} {self._scope}")
                node.test = _call("branch", node.test, site, node.test)
        elif isinstance(node, ast.Return) and self._depth:
            node.value = _call("returns", node, node.value or ast.Constant(None))
        return self.generic_visit(node)

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        returns = any(isinstance(part, ast.Return) for part in within(node))
        site = self._loop_site()
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1
        if isinstance(node, ast.For):
            head = node.iter = _call("over", node.iter, node.iter)
        else:
            test = ast.BoolOp(ast.And(), [_call("turn", node.test), node.test])
            head = node.test = _call("goes_on", node.test, test)
        scratch = ast.Constant(" ".join(sorted(self._scratch)))
        added: list[ast.stmt] = [
            ast.With([ast.withitem(_call("loop", head, site, scratch))], [node])
        ]
        if returns:
            again = ast.Return(_call("returned", head))
            added.append(ast.If(_call("has_returned", head), [again], []))
        return [ast.copy_location(statement, head) for statement in added]
