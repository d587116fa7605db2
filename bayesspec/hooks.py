"""The hooks through which every distribution, family, engine, query, data source and sink is registered."""

from collections.abc import Iterable

import pluggy

hookimpl = pluggy.HookimplMarker("bayesspec")
_hookspec = pluggy.HookspecMarker("bayesspec")


@_hookspec
def bayesspec_distributions() -> Iterable[object]:
    """Return subclasses of `Distribution`. A spec calls each by its class name."""
    raise NotImplementedError


@_hookspec
def bayesspec_families() -> Iterable[object]:
    """Return instances of `Family`."""
    raise NotImplementedError


@_hookspec
def bayesspec_engines() -> Iterable[object]:
    """Return instances of `Engine`."""
    raise NotImplementedError


@_hookspec
def bayesspec_queries() -> Iterable[object]:
    """Return instances of `Query`."""
    raise NotImplementedError


@_hookspec
def bayesspec_sources() -> Iterable[object]:
    """Return instances of `SourceKind`."""
    raise NotImplementedError


@_hookspec
def bayesspec_sinks() -> Iterable[object]:
    """Return instances of `Sink`."""
    raise NotImplementedError
