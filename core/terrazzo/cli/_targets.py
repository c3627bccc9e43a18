"""List the installed plugins, their architectures and this machine's devices.

Any listed architecture can be compiled for, with `terrazzo compile --arch` or TERRAZZO_OVERRIDE_ARCH.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import textwrap
import warnings
from typing import Any

from terrazzo.plugin.registry import Plugin, registry
from terrazzo.plugin.suggestions import SUGGESTIONS
from terrazzo.plugin.tools import Tool, dotted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list with one object for each plugin")


def execute(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the listing itself tells of broken plugins
        plugins = registry().plugins
    records = [_describe(plugin) for plugin in plugins.values()]
    if arguments.json:
        print(json.dumps(records, indent=2))
        return 0
    for record in records:
        print(f"{record['name']}: {record['status']}" + (f" ({record['error']})" if record["error"] else ""))
        if record["architectures"]:
            print(f"  device: {record['device']['arch'] if record['device'] else 'none'}")
            listing = f"  architectures: {', '.join(record['architectures'])}"
            print(textwrap.fill(listing, 100, subsequent_indent="    ", break_on_hyphens=False))
        for tool in record["tools"]:
            found = f"{tool['path']} (version {tool['version']}, from {tool['origin']})"
            print(f"  {tool['name']}: {found if tool['path'] else 'none; ' + tool['remedy']}")
            for path, reason in tool["passed_over"].items():
                print(f"    passed over {path}: {reason}")
    for suggestion in SUGGESTIONS:
        if suggestion.plugin not in plugins:
            print(f"{suggestion.plugin}: not installed (it comes with {suggestion.distribution})")
    return 0


def _describe(plugin: Plugin) -> dict[str, Any]:
    family, error, device, tools = plugin.family, plugin.problem, None, []
    if family is not None:
        try:
            tools = [_describe_tool(tool) for tool in family.tools()]
            driver = family.driver_class()
            device = dataclasses.asdict(driver().get_current_target()) if driver.is_active() else None
        except Exception as failure:  # one plugin's fault must not hide the others
            error = f"{type(failure).__name__}: {failure}"
    return {
        "name": plugin.name,
        "status": "disabled" if plugin.disabled else "broken" if error else "ready",
        "error": error,
        "backend": family.backend if family else None,
        "architectures": list(family.architectures) if family else [],
        "device": device,
        "tools": tools,
    }


def _describe_tool(tool: Tool) -> dict[str, Any]:
    found, passed_over = tool.search()
    return {
        "name": tool.name,
        "path": found and found.path,
        "version": found and dotted(found.version),
        "origin": found and found.origin,
        "passed_over": passed_over,
        "remedy": tool.remedy,
    }
