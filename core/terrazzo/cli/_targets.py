"""List each plugin, device and tool with its version, or why it is missing and how to fix that.

Any listed architecture can be compiled for, with `terrazzo compile --arch` or TERRAZZO_OVERRIDE_ARCH, whether
or not there is such a device. The exit status is 0, unless --check finds a fault.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import platform
import sys
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import terrazzo
from terrazzo.errors import TargetError
from terrazzo.plugin import Family
from terrazzo.plugin.registry import Plugin, registry
from terrazzo.plugin.suggestions import SUGGESTIONS
from terrazzo.plugin.tools import Tool, dotted

Record = dict[str, Any]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list with one object for each plugin")
    parser.add_argument(
        "--check", action="store_true", help="exit with 1 if a plugin is broken or cannot compile"
    )


def execute(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the listing itself tells of broken plugins
        plugins = registry().plugins
    records = [_describe(plugin) for plugin in plugins.values()]
    if arguments.json:
        print(json.dumps(records, indent=2))
    else:
        print(_versions())
        for record in records:
            print("", *_lines(record), sep="\n")
        for suggestion in SUGGESTIONS:
            if suggestion.plugin not in plugins:
                print(f"\n{suggestion.plugin}: not installed (it comes with {suggestion.distribution})")
    faulty = [record["name"] for record in records if record["error"] or record["cannot_compile"]]
    if arguments.check and faulty:
        print(f"terrazzo targets: error: not usable: {', '.join(faulty)}", file=sys.stderr)
        return 1
    return 0


def _versions() -> str:
    try:
        import llvmlite.binding

        llvm = f"llvmlite {llvmlite.__version__} with LLVM {dotted(llvmlite.binding.llvm_version_info)}"
    except (ImportError, OSError) as error:
        llvm = f"no llvmlite ({error}); reinstall it"
    system = f"{platform.system()} {platform.machine()}"
    return f"terrazzo {terrazzo.__version__}, Python {platform.python_version()}, {system}, {llvm}"


def _lines(record: Record) -> Iterator[str]:
    yield f"{record['name']}: {record['status']}" + (f" ({record['error']})" if record["error"] else "")
    if record["distribution"]:
        yield f"  from: {record['distribution']} {record['version']}"
    if record["remedy"]:
        yield f"  to fix: {record['remedy']}"
    if record["architectures"]:
        listing = f"  architectures: {', '.join(record['architectures'])}"
        yield textwrap.fill(listing, 100, subsequent_indent="    ", break_on_hyphens=False)
    yield from (f"  device: {device}" for device in record["devices"])
    if record["no_device"]:
        yield f"  device: none; {record['no_device']}"
        if record["simulator"]:
            yield "    TERRAZZO_SIMULATE=1 runs its kernels without one"
    for tool in record["tools"]:
        found = f"{tool['path']} (version {tool['version']}, from {tool['origin']})"
        yield f"  {tool['name']}: {found if tool['path'] else 'none; ' + tool['remedy']}"
        yield from (f"    passed over {path}: {reason}" for path, reason in tool["passed_over"].items())
    for reason, architectures in record["cannot_compile"].items():
        yield f"  cannot compile for {', '.join(architectures)}: {reason}"


def _describe(plugin: Plugin) -> Record:
    from importlib.metadata import entry_points

    family = plugin.family
    owner = next((point.dist for point in entry_points(group="terrazzo", name=plugin.name)), None)
    record: Record = {
        "name": plugin.name,
        "distribution": owner and owner.name,
        "version": owner and owner.version,
        "status": "ready",
        "error": plugin.problem,
        "remedy": None,
        "backend": family.backend if family else None,
        "architectures": list(family.architectures) if family else [],
        "simulator": bool(family and family.simulated_chip),
        "device": None,
        "devices": [],
        "no_device": None,
        "tools": [],
        "cannot_compile": {},
    }
    if family is not None:
        try:
            record["tools"] = [_describe_tool(tool) for tool in family.tools()]
            record["cannot_compile"] = _obstacles(family)
            record |= _describe_devices(family)
        except Exception as failure:  # one plugin's fault must not hide the others
            record["error"] = f"{type(failure).__name__}: {failure}"
    if plugin.disabled:
        record |= {"status": "disabled", "remedy": "take it out of TERRAZZO_DISABLE_PLUGINS"}
    elif record["error"]:
        remedy = f"upgrade or reinstall {record['distribution'] or 'it'}"
        record |= {"status": "broken", "remedy": f"{remedy}, or set TERRAZZO_DISABLE_PLUGINS={plugin.name}"}
    return record


def _describe_devices(family: Family) -> Record:
    driver = family.driver_class()
    try:
        lines = list(family.describe_devices()) if family.describe_devices else []
    except TargetError as reason:
        return {"no_device": str(reason)}
    if not driver.is_active():
        return {"no_device": "the plugin finds no such hardware"}
    target = driver().get_current_target()
    return {"device": dataclasses.asdict(target), "devices": lines or [str(target.arch)]}


def _obstacles(family: Family) -> dict[str, list[str]]:
    """The architectures that cannot be compiled for, by the reason. A back end's hash needs all its tools."""
    obstacles: dict[str, list[str]] = {}
    for name in family.architectures:
        try:
            if target := family.parse_architecture(name):
                family.make_backend(target).hash()
        except TargetError as error:
            obstacles.setdefault(str(error).partition("\n")[0], []).append(name)
    return obstacles


def _describe_tool(tool: Tool) -> Record:
    found, passed_over = tool.search()
    return {
        "name": tool.name,
        "path": found and found.path,
        "version": found and dotted(found.version),
        "origin": found and found.origin,
        "passed_over": passed_over,
        "remedy": tool.advice,
    }
