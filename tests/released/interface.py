"""The public names, signatures and commands of the installed metalrnn, as plain data."""

import importlib
import inspect

import click

MODULES = ("metalrnn", "metalrnn.torch", "metalrnn.refimpl")
_BOOKKEEPING = {
    *("__annotations__", "__dataclass_fields__", "__dataclass_params__", "__dict__", "__doc__"),
    *("__firstlineno__", "__match_args__", "__module__", "__slots__", "__static_attributes__"),
    *("__weakref__", "__getstate__", "__setstate__", "__prepare_scriptable__"),
}


def names():
    """Each public name's parameters, as [name, kind, default], or None if it is not callable."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value)
            for member in _members(value) if inspect.isclass(value) else ():
                found[f"{path}.{member}"] = parameters(getattr(value, member, None))
    return found


def commands(main):
    """The flags and arguments of each command of the program `main`."""
    context = click.Context(main)
    found = {name: main.get_command(context, name) for name in main.list_commands(context)}
    return {
        name: {flag: _option(p) for p in command.params for flag in p.opts}
        for name, command in {"": main, **found}.items()
    }


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("metalrnn")]
    members = {name for base in ours for name in vars(base)}
    members |= set(getattr(cls, "__dataclass_fields__", ()))
    public = {name for name in members if not name.startswith("_") or name.endswith("__")}
    return sorted(public - _BOOKKEEPING - {"__init__"})


def parameters(value):
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[p.name, p.kind.name, _default(p.default)] for p in found]


def _default(value):
    return None if value is inspect.Parameter.empty else repr(value)


def _option(parameter):
    facts = parameter.to_info_dict()
    kept = {key: facts.get(key) for key in ("required", "multiple", "is_flag", "default")}
    return kept | {"type": facts["type"]["param_type"], "choices": facts["type"].get("choices", [])}
