"""Keeps released modules and names importable where they were, with a DeprecationWarning. `moved.py` lists them."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from layerswarm.common.moved import MOVED

_PREFIX = "layerswarm."
_HAVE_LOST_NAMES = {old.partition(":")[0] for old in MOVED if ":" in old}


def _locate(module: str, name: str) -> tuple[ModuleType, str]:
    """Return the module that now holds a name of a released module, and what it is called there."""
    new = MOVED.get(f"{module}:{name}") or f"{MOVED[module]}:{name}"
    new_module, _, new_name = new.partition(":")
    return importlib.import_module(_PREFIX + new_module), new_name


def _listed_names(module: str) -> list[str]:
    return [old.partition(":")[2] for old in MOVED if old.startswith(f"{module}:")]


def _import_old_child(name: str) -> ModuleType:
    """Import a moved module that is asked for as an attribute of its package. The warning is for whoever asked."""
    old = module_from_spec(ModuleSpec(name, _OldModuleLoader()))
    _announce_move(name, stacklevel=4)
    package, _, child = name.rpartition(".")
    setattr(sys.modules[package], child, sys.modules.setdefault(name, old))
    return sys.modules[name]


def _announce_move(name: str, stacklevel: int) -> None:
    new = _PREFIX + MOVED[name.removeprefix(_PREFIX)]
    warnings.warn(f"{name} is now {new}.", DeprecationWarning, stacklevel=stacklevel)
    importlib.import_module(new)


def _moved_name(module: str, name: str) -> Any:
    """The `__getattr__` of a module that is still there."""
    if name == "__all__":
        own = [each for each in vars(sys.modules[_PREFIX + module]) if not each.startswith("_")]
        return [*own, *_listed_names(module)]
    if f"{module}.{name}" in MOVED:
        return _import_old_child(f"{_PREFIX}{module}.{name}")
    if f"{module}:{name}" not in MOVED:
        raise AttributeError(f"module '{_PREFIX}{module}' has no attribute '{name}'")
    holder, new_name = _locate(module, name)
    message = f"{_PREFIX}{module}.{name} is now {holder.__name__}.{new_name}."
    warnings.warn(message, DeprecationWarning, stacklevel=2)
    return getattr(holder, new_name)


class _OldModule(ModuleType):
    """Stands for a module that has moved. Reading and setting a name both reach its new place."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        return getattr(*_locate(self.__name__.removeprefix(_PREFIX), name))

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__"):
            super().__setattr__(name, value)
        else:
            setattr(*_locate(self.__name__.removeprefix(_PREFIX), name), value)

    def __delattr__(self, name: str) -> None:
        delattr(*_locate(self.__name__.removeprefix(_PREFIX), name))

    def __dir__(self) -> list[str]:
        module = self.__name__.removeprefix(_PREFIX)
        return [*dir(importlib.import_module(_PREFIX + MOVED[module])), *_listed_names(module)]


class _OldModuleLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        _announce_move(module.__name__, stacklevel=3)


class _LoaderWithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_moved_name, self.name.removeprefix(_PREFIX))


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        module = name.removeprefix(_PREFIX)
        if module in MOVED:
            return ModuleSpec(name, _OldModuleLoader())
        if module not in _HAVE_LOST_NAMES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _LoaderWithOldNames(name, spec.loader.path)
        return spec


_FINDER = _Finder()


def keep_old_paths(package: str) -> None:
    """Each package calls this when it is imported, which is before any of its modules."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    vars(sys.modules[package])["__getattr__"] = partial(_moved_name, package.removeprefix(_PREFIX))
