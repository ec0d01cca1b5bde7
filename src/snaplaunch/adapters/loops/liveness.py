"""Find the variables that each turn of a loop sets before it reads them. They need no saving.

These are the batches and activations, which may be larger than the model.
"""

import ast
from collections.abc import Callable, Iterable, Iterator

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.Lambda)
Test = Callable[[ast.AST], bool]


def within(node: ast.AST) -> Iterator[ast.AST]:
    """Yield what a node holds, but for the bodies of other scopes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, SCOPES):
            yield from within(child)


def scratch_names(
    scope: ast.Module | ast.FunctionDef, is_followed: Test, may_save: Test
) -> set[str]:
    """`may_save` tells the statements during which a checkpoint may be taken."""
    live: set[str] = set()

    def block(statements: Iterable[ast.stmt], fresh: set[str]) -> None:
        """Note the reads of all names but the `fresh`, which no checkpoint can have followed."""
        for node in statements:
            if isinstance(node, ast.For | ast.While | ast.If):
                head = node.iter if isinstance(node, ast.For) else node.test
                turn = set[str]() if may_save(node) and not isinstance(node, ast.If) else set(fresh)
                live.update(_read(head) - (set() if may_save(head) else turn))
                if isinstance(node, ast.For):
                    live.update(_read(node.target))
                    turn |= _set_by(node.target)
                block(node.body, set() if may_save(head) else turn)
                block(node.orelse, set() if may_save(node) else set(fresh))
            elif isinstance(node, ast.With) and not any(map(may_save, node.items)):
                live.update(*(_read(item) - fresh for item in node.items))
                block(node.body, fresh)
                continue
            else:  # the arguments of a call are saved as its function's variables
                is_call = isinstance(node, ast.Expr | ast.Assign) and isinstance(
                    node.value, ast.Call
                )
                live.update(_read(node) - (set() if may_save(node) and not is_call else fresh))
            if may_save(node):
                fresh.clear()
            if isinstance(node, ast.Assign):
                fresh.update(*map(_set_by, node.targets))

    block(scope.body, set())
    for node in ast.walk(scope):
        if node is not scope and isinstance(node, (*_FUNCTIONS, ast.Lambda, ast.GeneratorExp)):
            live |= _read(node)  # which may run at any time
        elif isinstance(node, ast.Global | ast.Nonlocal):
            live.update(node.names)
    loops = (node for node in within(scope) if is_followed(node))
    return set().union(*map(_set_by, loops)) - live


def _set_by(node: ast.AST) -> set[str]:
    names = (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _read(node: ast.AST) -> set[str]:
    """Return the names that a node reads from the scope around it."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    found = set[str]().union(*map(_read, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign):
        found |= _set_by(node.target)
    if isinstance(node, _FUNCTIONS):
        own = (t for inner in within(node) if isinstance(inner, ast.Assign) for t in inner.targets)
        found -= set[str]().union(*map(_set_by, own))
    return found
