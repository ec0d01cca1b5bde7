"""A model's blocks: the parts that are sharded, filled and recomputed one at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from torch import nn

from snaplaunch.common.wording import some
from snaplaunch.runs.failures import SetupError

Names = str | type[nn.Module] | Iterable[str | type[nn.Module]]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find(model: nn.Module, names: Names = ()) -> list[nn.Module]:
    """Return the named blocks or else the repeated ones, inner blocks first.

    A block that shares a parameter with the rest of the model is left to the module with both.
    """
    wanted = [names] if isinstance(names, str | type) else list(names)
    if wanted:
        found = {block for name in wanted for block in _named(model, name)}
    else:
        found = set(_repeated(model, layers_too=False)) or set(_repeated(model, layers_too=True))
    ordered = [module for module in reversed(list(model.modules())) if module in found]
    return [module for module in ordered if _owns_its_parameters(module, model)]


def _named(model: nn.Module, name: str | type[nn.Module]) -> list[nn.Module]:
    """Find submodules by class or by path. A `*` in a path stands for one name."""
    inner = {path: module for path, module in model.named_modules() if path and _can_run(module)}
    found = [
        module
        for path, module in inner.items()
        if (isinstance(module, name) if isinstance(name, type) else _is_called(name, path, module))
    ]
    if not found:
        classes = Counter(
            type(module).__name__ for module in inner.values() if _has_parameters(module)
        )
        raise SetupError(
            f"The model has no block {getattr(name, '__name__', name)}. Name a class, or a path "
            f"such as layers.*. Its classes with parameters are {some(list(classes), 12)}."
        )
    return found


def _is_called(name: str, path: str, module: nn.Module) -> bool:
    is_at = fnmatchcase(path, name) and path.count(".") == name.count(".")
    return is_at or name == type(module).__name__


def _repeated(module: nn.Module, layers_too: bool) -> Iterator[nn.Module]:
    """Yield the outermost modules whose container holds several of their class."""
    members = [member for member in module.children() if _has_parameters(member)]
    classes = Counter(map(type, members))
    for member in members:
        is_repeated = isinstance(module, _CONTAINERS) and classes[type(member)] > 1
        if is_repeated and _can_run(member) and (layers_too or any(member.children())):
            yield member
        else:
            yield from _repeated(member, layers_too)


def _can_run(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _has_parameters(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def _owns_its_parameters(block: nn.Module, model: nn.Module) -> bool:
    inside, rest = {*map(id, block.parameters())}, [model]
    for module in rest:
        if inside.intersection(map(id, module.parameters(recurse=False))):
            return False
        rest += (child for child in module.children() if child is not block)
    return True
