"""The public Python names and command-line options, and the rules by which they may change."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import pkgutil

from turnout import cli
from turnout.bench.runner import all_suites

PACKAGES = ["turnout.torch", "turnout.jax", "turnout.te"]
PROTOCOLS = {"__call__", "__getitem__", "__iter__", "__len__"}
# Functions make these. Their constructors take a private type.
NOT_CONSTRUCTED = {"Quantized", "GroupedQuantized"}
POSITIONAL = {"POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"}


def public_modules():
    """Those that have `__all__`."""
    names = ["turnout", *PACKAGES]
    for package in PACKAGES:
        found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        names += [module.name for module in found if "._" not in module.name]
    return [module for module in map(importlib.import_module, names) if hasattr(module, "__all__")]


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def describe(value):
    if isinstance(value, enum.Enum):
        return {"value": repr(value.value)}
    if isinstance(value, property):
        return {"settable": True} if value.fset else {}
    if not inspect.isclass(value):
        return {"parameters": _parameters(value)} if callable(value) else {}
    foreign = {base.__name__ for base in value.__mro__ if not base.__module__.startswith("turnout")}
    described = {"bases": sorted(foreign - {"object", "Generic"})}
    if issubclass(value, tuple):  # A new field would break unpacking.
        described["fields"] = list(value._fields)
    if not issubclass(value, enum.Enum) and value.__name__ not in NOT_CONSTRUCTED:
        described["parameters"] = _parameters(value)
    return described


def _members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("turnout")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def _options():
    (commands,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        positional = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            described = {"nargs": action.nargs, "default": repr(action.default)}
            if action.choices is not None:
                described["choices"] = sorted(action.choices)
            for name in action.option_strings or [f"argument {positional.index(action)}"]:
                yield f"turnout {command} {name}", described
        needed = [action.dest for action in parser._actions if action.required and action.nargs != "*"]
        yield f"turnout {command}", {"required": needed}
    yield "turnout bench SUITE", {"choices": list(all_suites())}


def _look_up(name):
    """The description of "module:name" or "module:Class.member", or None if it is gone."""
    try:
        return describe(pkgutil.resolve_name(name))
    except (AttributeError, ImportError):
        owner, _, field = name.rpartition(".")
        kind = pkgutil.resolve_name(owner) if ":" in owner and _look_up(owner) is not None else None
        return {} if field in getattr(kind, "__dataclass_fields__", ()) else None


def record():
    names = []
    for module in public_modules():
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            members = _members(value) if inspect.isclass(value) else []
            names += [path, *(f"{path}.{member}" for member in members)]
    return {name: _look_up(name) for name in names} | dict(_options())


def _parameter_breaks(before, now):
    by_name = {name: (kind, default) for name, kind, default in now}
    for place, (name, kind, default) in enumerate(before):
        if kind.startswith("VAR_"):
            if kind not in (other for _, other, _ in now):
                yield f"*{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        elif by_name[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is now {by_name[name][0]}"
        elif kind in POSITIONAL and [other for other, _, _ in now].index(name) != place:
            yield f"{name} has moved"
        elif default is not None and by_name[name][1] != default:
            yield f"the default of {name} was {default}, and is {by_name[name][1]}"
    for name, kind, default in now:
        if default is None and not kind.startswith("VAR_") and name not in (old for old, _, _ in before):
            yield f"{name} is new and has no default"


def changes_that_break(before, now):
    """Additions break nothing: an optional parameter after the others, a choice, a base class."""
    if now is None:
        yield "it is gone"
        return
    for key, old in before.items():
        new = now.get(key)
        if key == "parameters" and new is not None:
            yield from _parameter_breaks(old, new)
        elif key in ("bases", "choices"):
            kept = old if new is None and key == "choices" else new or []
            yield from (f"{item} is no longer among its {key}" for item in old if item not in kept)
        elif new != old:
            yield f"{key} was {old}, and is {new}"


def breaks(recorded):
    """What today's turnout breaks of a recorded release, in words."""
    options = dict(_options())
    for name, before in recorded.items():
        now = options.get(name) if " " in name else _look_up(name)
        yield from (f"{name}: {change}" for change in changes_that_break(before, now))
