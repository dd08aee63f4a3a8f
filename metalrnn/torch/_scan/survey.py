"""Looks over all the Python that a cell can reach, in every call, so that no trace goes stale.

A survey finds the parameters and buffers, and makes a key of everything else that a trace could
have taken in: attributes, closures, globals and defaults. Equal keys mean the same step.
"""

import dis
import enum
import functools
import sys
import sysconfig
import types
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

MAX_DEPTH = 4  # of objects within objects. Modules, functions and containers do not count

_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device}
_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),)
_OWN_ATTRIBUTES = vars(nn.Module()).keys() - {"training"}  # its parameters, children and hooks
_CALL_HOOKS = {name for name in _OWN_ATTRIBUTES if name.endswith("_hooks") and "ward" in name}

# Variables that a cell changes by itself, such as a count of its calls. They are left out of keys.
unwatched: set[Hashable] = set()


class Survey:
    def __init__(self, *roots: Any) -> None:
        self.tensors: dict[int, Tensor] = {}  # the parameters and the buffers, by id
        self.modules: list[nn.Module] = []
        self.hooked: list[nn.Module] = []
        # The key's parts: None for the modules', and (owner, name) for each variable's.
        self.parts: dict[Any, list[Any]] = defaultdict(list)
        self._numbers: dict[int, int] = {}
        self._open: set[int] = set()
        self._visit(roots, self.parts[None], 0)

    def key(self) -> Hashable:
        return tuple(map(tuple, self.parts.values()))

    def _visit(self, item: Any, key: list[Any], depth: int, is_owned: bool = False) -> None:
        kind = type(item)
        key.append(kind)
        if kind in _PLAIN or isinstance(item, enum.Enum | np.generic):
            key.append(item)
        elif isinstance(item, Tensor):
            if is_owned:
                self.tensors[id(item)] = item
                key += self._number(item), item.requires_grad
            key += () if nn.parameter.is_lazy(item) else (item.shape, item.dtype, item.device)
        elif isinstance(item, nn.Module | types.FunctionType | type):
            is_new = id(item) not in self._numbers
            key.append(self._number(item))
            if is_new:
                self._visit_definition(item, depth)
        elif id(item) not in self._open:  # a container may hold itself
            self._open.add(id(item))
            self._visit_contents(item, key, depth, is_owned)
            self._open.remove(id(item))

    def _number(self, item: Any) -> int:
        return self._numbers.setdefault(id(item), len(self._numbers))

    def _visit_contents(self, item: Any, key: list[Any], depth: int, is_owned: bool) -> None:
        if isinstance(item, dict):
            contents = [part for pair in item.items() for part in pair]
        elif isinstance(item, tuple | list | set | frozenset):
            contents = list(item)
        elif isinstance(item, slice):
            contents = [item.start, item.stop, item.step]
        elif isinstance(item, np.ndarray):
            contents = [item.shape, item.dtype.str, item.tobytes()]
        elif isinstance(item, functools.partial):
            contents = [item.func, item.args, item.keywords]
        elif isinstance(item, types.MethodType):
            contents = [item.__func__, item.__self__]
        elif isinstance(item, staticmethod | classmethod | property):
            contents = [item.fget if isinstance(item, property) else item.__func__]
        elif depth < MAX_DEPTH and not isinstance(item, types.ModuleType) and _attributes(item):
            contents, depth = [type(item), *_attributes(item)], depth + 1
        else:
            key.append(_Identity(item))
            return
        key.append(len(contents))
        for part in contents:
            self._visit(part, key, depth, is_owned)

    def _visit_definition(self, item: Any, depth: int) -> None:
        key = self.parts[None]
        if isinstance(item, nn.Module):
            self._visit_module(item, key, depth)
        elif isinstance(item, type):
            key.append(item)
            for owner in _own_classes(item):
                for name, member in list(vars(owner).items()):
                    if name == "__call__" or not name.startswith("__"):
                        self._visit_variable((owner, name), member, depth)
        else:
            code = item.__code__
            key.append(code)
            for name, cell in zip(code.co_freevars, item.__closure__ or (), strict=True):
                self._visit_variable((code, name), _contents(cell), depth)
            if not _is_installed(item.__globals__.get("__name__")):
                self._visit((item.__defaults__, item.__kwdefaults__), key, depth)
                self._visit_globals(code, item.__globals__, depth)

    def _visit_module(self, module: nn.Module, key: list[Any], depth: int) -> None:
        self.modules.append(module)
        self._visit(type(module), key, depth)
        for name, member in vars(module).items():
            if name not in _OWN_ATTRIBUTES:
                key.append(name)
                self._visit(member, key, depth)
            elif member and name in _CALL_HOOKS:
                key.append(name)
                self.hooked.append(module)
            elif member and "hook" not in name:
                self._visit(member, key, depth, is_owned=True)

    def _visit_globals(self, code: types.CodeType, names: Mapping[str, Any], depth: int) -> None:
        loaded, attributes = _names_in(code)
        for name in loaded:
            member = names.get(name)
            self._visit_variable((code, name), member, depth)
            if isinstance(member, types.ModuleType) and not _is_installed(member.__name__):
                settings = [vars(member).get(attribute) for attribute in attributes]
                self._visit_variable((code, name), settings, depth)

    def _visit_variable(self, variable: tuple[Any, str], member: Any, depth: int) -> None:
        if variable not in unwatched:
            self._visit(member, self.parts[variable], depth)


class _Identity:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, item: Any) -> None:
        self._item = item

    def __hash__(self) -> int:
        return id(self._item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._item is other._item


def _attributes(item: Any) -> list[Any]:
    slots = getattr(type(item), "__slots__", ())
    own = [getattr(item, name, None) for name in slots if not name.startswith("__")]
    return own + [vars(item)] if getattr(item, "__dict__", None) else own


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


@functools.cache
def _is_installed(module: str | None) -> bool:
    """A library's globals and class attributes are taken to stay as they are."""
    name = (module or "").partition(".")[0]
    if name in ("torch", "metalrnn") or name in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name != "__main__" and file.startswith(_INSTALLED)


@functools.lru_cache(1024)
def _own_classes(kind: type) -> list[type]:
    return [owner for owner in kind.__mro__ if not _is_installed(owner.__module__)]


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that some code reads, and all its names. Functions inside it count too."""
    loaded = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"]
    names = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            loaded += _names_in(inner)[0]
            names += _names_in(inner)[1]
    return list(dict.fromkeys(loaded)), names
