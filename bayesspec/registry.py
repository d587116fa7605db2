"""Collect the extensions that the built-in packages and plugins register through pluggy."""

import importlib.util
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from bayesspec import data, distributions, hooks
from bayesspec.data import SourceKind
from bayesspec.distributions import Distribution
from bayesspec.errors import SpecError
from bayesspec.inference import builtin_engines, conjugate
from bayesspec.inference.builtin_engines import Engine
from bayesspec.inference.conjugate import Family
from bayesspec.posterior import queries
from bayesspec.posterior.queries import Query
from bayesspec.report import sinks
from bayesspec.report.sinks import Sink

BUILT_IN_ORIGIN = "built in"
_BUILT_IN_PLUGINS = (distributions, conjugate, builtin_engines, queries, data, sinks)
# For each field of `Registry`: the noun for one extension in messages, and its base class.
_EXTENSION_TYPES: dict[str, tuple[str, type]] = {
    "distributions": ("distribution", Distribution),
    "families": ("family", Family),
    "engines": ("engine", Engine),
    "queries": ("query", Query),
    "sources": ("data source", SourceKind),
    "sinks": ("sink", Sink),
}
type PluginLike = str | Path | ModuleType
# Plugin files with one stem share a name in `sys.modules`, so threads load them in turn.
_LOAD_LOCK = threading.RLock()


@dataclass(frozen=True)
class Registry:
    """All registered extensions, by kind and name, in order of priority."""

    distributions: Mapping[str, type[Distribution]]
    families: Mapping[str, Family]
    engines: Mapping[str, Engine]
    queries: Mapping[str, Query]
    sources: Mapping[str, SourceKind]
    sinks: Mapping[str, Sink]
    origins: Mapping[tuple[str, str], str]
    """The plugin that registered each extension, keyed by field name and extension name."""


@contextmanager
def _wrap_plugin_errors(origin: str) -> Iterator[None]:
    """Convert any exception in the block to a `SpecError` that names the plugin `origin`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = f"the plugin {origin} is broken: {type(error).__name__}: {error}"
        raise SpecError(cause, fix="Correct it, or run without it.") from error


def _import_plugin_file(path: Path, cleanup: ExitStack) -> ModuleType:
    """Execute the plugin at `path`. It is in `sys.modules`, where `dataclass` looks for it, until `cleanup` closes."""
    spec = importlib.util.spec_from_file_location(f"_bayesspec_plugin_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise SpecError(f"there is no Python file {path}", fix="Give --plugin a file that ends in .py.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    cleanup.callback(sys.modules.pop, spec.name, None)
    with _wrap_plugin_errors(str(path)):
        spec.loader.exec_module(module)
    return module


@cache
def _load_installed_plugins() -> list[tuple[str, object]]:
    """Return the built-in plugins and those with an entry point in the group `bayesspec`, each with its origin."""
    plugins: list[tuple[str, object]] = [(BUILT_IN_ORIGIN, module) for module in _BUILT_IN_PLUGINS]
    for entry_point in sorted(entry_points(group="bayesspec"), key=lambda entry_point: entry_point.name):
        origin = entry_point.dist.name if entry_point.dist else entry_point.name
        with _wrap_plugin_errors(origin):
            plugins.append((origin, entry_point.load()))
    return plugins


def _call_hook(
    manager: pluggy.PluginManager, field: str, origins: Mapping[str, str]
) -> Iterator[tuple[str, str, object]]:
    """Call the hook for `field` through `manager`, and yield the origin, the name and the value of each extension.

    `origins` maps pluggy's plugin names to origins. Plugins are called one at a time, inside all hook wrappers, so that
    each extension and each error can be attributed.
    """
    noun, base_class = _EXTENSION_TYPES[field]
    hook_name = f"bayesspec_{field}"
    implementations = getattr(manager.hook, hook_name).get_hookimpls()
    providers = [item for item in reversed(implementations) if not (item.wrapper or item.hookwrapper)]
    for provider in providers:
        origin = origins[provider.plugin_name]
        caller = manager.subset_hook_caller(hook_name, [other.plugin for other in providers if other is not provider])
        with _wrap_plugin_errors(origin):
            (extensions,) = caller() or [None]
            named_extensions = [(_validate_and_get_name(item, noun, base_class), item) for item in extensions]
        for name, extension in named_extensions:
            yield origin, name, extension


def _build_registry(plugins: Sequence[tuple[str, object]]) -> Registry:
    """Register `plugins`, which are pairs of an origin and a module in order of priority, and collect extensions."""
    manager = pluggy.PluginManager("bayesspec")
    manager.add_hookspecs(hooks)
    origins_by_plugin_name: dict[str, str] = {}
    # pluggy calls the plugin that was registered last first.
    for index, (origin, plugin) in enumerate(reversed(plugins)):
        plugin_name = f"{origin} ({index})"
        origins_by_plugin_name[plugin_name] = origin
        with _wrap_plugin_errors(origin):
            manager.register(plugin, plugin_name)
            manager.check_pending()
            if not manager.get_hookcallers(plugin):
                raise ValueError("it has no function marked with @hookimpl")
    extensions: dict[str, dict[str, Any]] = {field: {} for field in _EXTENSION_TYPES}
    origins: dict[tuple[str, str], str] = {}
    for field, (noun, _) in _EXTENSION_TYPES.items():
        for origin, name, extension in _call_hook(manager, field, origins_by_plugin_name):
            if name in extensions[field]:
                raise _make_duplicate_name_error(noun, name, origins[field, name], origin)
            extensions[field][name] = extension
            origins[field, name] = origin
    return Registry(**extensions, origins=origins)


def _make_duplicate_name_error(noun: str, name: str, *origins: str) -> SpecError:
    """Return the error for a `noun`, such as a sink, whose `name` both of the two `origins` register."""
    first, second = ("bayesspec itself" if origin == BUILT_IN_ORIGIN else origin for origin in origins)
    cause = f"the {noun} `{name}` is registered twice: by {first} and by {second}"
    return SpecError(cause, fix="Rename one, or run without one of them.")


def _validate_and_get_name(extension: object, noun: str, base_class: type[Any]) -> str:
    """Return the name of `extension`. Raise `TypeError`, calling it a `noun`, unless it derives from `base_class`."""
    if base_class is Distribution:
        if not (isinstance(extension, type) and issubclass(extension, base_class)):
            raise TypeError(f"a {noun} is a subclass of `{base_class.__name__}`, and it gave {extension!r}")
        return extension.__name__
    if not isinstance(extension, base_class):
        raise TypeError(f"a {noun} is an instance of `{base_class.__name__}`, and it gave {extension!r}")
    if isinstance(extension, Family):
        _ = extension.parameter  # Raises if the slot is none of the likelihood's parameters.
    return str(extension.name)


@cache
def _load_default_registry() -> Registry:
    """Return the registry of the built-in and installed plugins alone."""
    return _build_registry(_load_installed_plugins())


def load_registry(plugins: Sequence[PluginLike] = ()) -> Registry:
    """Return the registry of the built-in plugins, the installed plugins, and the files or modules in `plugins`."""
    with _LOAD_LOCK, ExitStack() as cleanup:
        if not plugins:
            return _load_default_registry()
        extra_plugins: list[tuple[str, object]] = []
        for plugin in plugins:
            if isinstance(plugin, str | Path):
                extra_plugins.append((str(plugin), _import_plugin_file(Path(plugin), cleanup)))
            else:
                extra_plugins.append((plugin.__name__, plugin))
        return _build_registry([*_load_installed_plugins(), *extra_plugins])
