"""Finding the installed plugins, and asking them what they bring."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING

import pluggy

from terrazzo import knobs
from terrazzo.errors import TargetError
from terrazzo.host.locks import unforked
from terrazzo.plugin import hooks
from terrazzo.plugin.interfaces import API_VERSION, Family
from terrazzo.plugin.suggestions import suggest

if TYPE_CHECKING:
    from terrazzo.plugin.interfaces import Backend, Target

_SECTION = re.compile(r"^\[terrazzo\]\s*$(.*?)(?=^\[|\Z)", re.MULTILINE | re.DOTALL)
_ENTRY = re.compile(r"^\s*([^\s=#;]+)\s*=\s*([\w.]+)", re.MULTILINE)


@dataclass(eq=False)
class Plugin:
    """One entry point. It is in use unless it is `disabled` or has a `problem`."""

    name: str
    module_name: str
    disabled: bool = False
    problem: str | None = None
    family: Family | None = None
    knob_groups: dict[str, knobs.base_knobs] = field(default_factory=dict)
    edits_pipelines: bool = False
    #: From the hook. Those of its family are there.
    language_extras: dict[str, str] = field(default_factory=dict)

    @property
    def extends_others(self) -> bool:
        """Whether its code has a say in what other plugins' targets compile."""
        return self.edits_pipelines or bool(self.language_extras)


def _entry_points() -> Iterator[tuple[str, str]]:
    # Importing importlib.metadata and parsing every distribution would cost a tenth of the start-up time.
    for folder in sys.path:
        try:
            names = sorted(os.listdir(folder or "."))
        except NotADirectoryError:
            from importlib.metadata import distributions

            for distribution in distributions(path=[folder]):
                yield from ((e.name, e.module) for e in distribution.entry_points.select(group="terrazzo"))
            continue
        except OSError:
            continue
        for name in names:
            if name.endswith((".dist-info", ".egg-info")):
                yield from _declared_in(os.path.join(folder, name, "entry_points.txt"))


def _declared_in(path: str) -> list[tuple[str, str]]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            section = _SECTION.search(file.read())
    except OSError:
        return []
    return _ENTRY.findall(section[1]) if section else []


class Registry:
    """The plugins of this process."""

    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("terrazzo")
        self.manager.add_hookspecs(hooks)
        self.plugins: dict[str, Plugin] = {}
        self.backends: dict[Target, Backend] = {}

    def discover(self) -> None:
        disabled = knobs.runtime.disable_plugins.replace(",", " ").split()
        for name, module_name in _entry_points():
            if name in self.plugins:
                continue
            plugin = self.plugins[name] = Plugin(name, module_name, disabled=name in disabled)
            if plugin.disabled:
                continue
            try:
                self._adopt(plugin, importlib.import_module(module_name))
            except (Exception, SystemExit) as error:
                plugin.problem = f"{type(error).__name__}: {error}"
                if self.manager.has_plugin(name):
                    self.manager.unregister(name=name)

    def _adopt(self, plugin: Plugin, module: ModuleType) -> None:
        version = getattr(module, "TERRAZZO_API_VERSION", 1)
        if type(version) is not int:
            raise TypeError(f"TERRAZZO_API_VERSION must be an integer such as {API_VERSION}, not {version!r}")
        if version != API_VERSION:
            older = "the plugin" if version < API_VERSION else "terrazzo"
            raise ImportError(
                f"it needs version {version} of the plugin API, and this is {API_VERSION}; upgrade {older}"
            )
        self.manager.register(module, plugin.name)
        self.manager.check_pending()
        others = [other for other in self.manager.get_plugins() if other is not module]
        families = self.manager.subset_hook_caller("terrazzo_family", others)()
        groups = self.manager.subset_hook_caller("terrazzo_knobs", others)()
        if families and not isinstance(families[0], Family):
            raise TypeError(f"terrazzo_family returned {families[0]!r}, which is not a Family")
        extras = self.manager.subset_hook_caller("terrazzo_language_extras", others)()
        plugin.knob_groups, plugin.language_extras = dict(*groups), dict(*extras)
        plugin.family = families[0] if families else None
        editors = self.manager.hook.terrazzo_edit_pipeline.get_hookimpls()
        plugin.edits_pipelines = any(editor.plugin is module for editor in editors)

    @property
    def families(self) -> list[Family]:
        return [plugin.family for plugin in self.plugins.values() if plugin.family]

    def family_of(self, target: Target) -> Family:
        for family in self.families:
            if family.backend == target.backend:
                return family
        raise self.missing(f"no plugin compiles for the back end {target.backend!r}", target.backend)

    def parse_architecture(self, name: str) -> Target:
        """The target that a name such as `x86-64-v3` stands for."""
        for family in self.families:
            if target := family.parse_architecture(name):
                return target
        valid = [architecture for family in self.families for architecture in family.architectures]
        listing = f" (the installed plugins know {', '.join(valid)})" if valid else ""
        raise self.missing(f"unknown architecture {name!r}{listing}", name)

    def missing(self, what: str, name: str) -> TargetError:
        """An error that says `what`, and how to get the plugin for `name`: a chip, back end or device."""
        suggestion = suggest(name)
        plugin = self.plugins.get(suggestion.plugin if suggestion else name)
        if plugin is not None and plugin.disabled:
            remedy = f": the plugin {plugin.name!r} is switched off by TERRAZZO_DISABLE_PLUGINS"
        elif plugin is not None and plugin.problem:
            remedy = f": the plugin {plugin.name!r} did not load ({plugin.problem})"
        elif plugin is None and suggestion:
            remedy = f": the plugin {suggestion.plugin!r} is missing; install {suggestion.distribution}"
        else:
            remedy = "".join(
                f"; the plugin {p.name!r} did not load ({p.problem})"
                for p in self.plugins.values()
                if p.problem
            )
        return TargetError(what + remedy)


@functools.cache
@unforked()
def registry() -> Registry:
    """The plugins, which are loaded on the first call."""
    found = Registry()
    found.discover()
    for plugin in found.plugins.values():
        if plugin.problem:
            message = f"the terrazzo plugin {plugin.name!r} did not load ({plugin.problem})"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return found


def knob_groups() -> dict[str, knobs.base_knobs]:
    return {name: group for p in registry().plugins.values() for name, group in p.knob_groups.items()}


def language_extras() -> dict[str, str]:
    tables = [plugin.language_extras for plugin in registry().plugins.values()]
    tables += [dict(family.language_extras) for family in registry().families]
    return {name: path for table in tables for name, path in table.items()}
