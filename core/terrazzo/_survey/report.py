"""The findings as a table, and as JSON."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from terrazzo._survey.findings import Finding, Variant
from terrazzo._table import format_table
from terrazzo.plugin import Usage

FORMAT = 1
_HEADER = "kernel", "arch", "fit", "registers", "spills", "shared", "occupancy", "matrix instructions"
_MOST_NAMES, _MOST_REASONS = 2, 3


class Report:
    def __init__(self, findings: Iterable[Finding], archs: Sequence[str]) -> None:
        self._archs = archs
        self._findings = sorted(findings, key=lambda x: (x.kernel, x.file, x.line, archs.index(x.arch)))

    @property
    def misfits(self) -> list[Finding]:
        return [finding for finding in self._findings if not finding.fits]

    def as_json(self) -> dict[str, Any]:
        def config(variant: Variant) -> dict[str, Any]:
            given = {"arguments": variant.arguments, "options": variant.options, "refused": variant.refused}
            return given | (variant.usage or dict.fromkeys(Usage._fields))

        launches = [
            {"kernel": x.kernel, "file": x.file, "line": x.line, "arch": x.arch, "fits": x.fits}
            | {"configs": [*map(config, x.variants)]}
            for x in self._findings
        ]
        return {"format": FORMAT, "archs": self._archs, "fits": not self.misfits, "launches": launches}

    def __str__(self) -> str:
        if not self._findings:
            return "No kernel was launched."
        groups: dict[object, list[Finding]] = {}
        for finding in self._findings:
            groups.setdefault((finding.kernel, finding.file, finding.line, finding.arch), []).append(finding)
        table = format_table(_HEADER, [*map(_row, groups.values())])
        refusals = "\n".join(line for group in groups.values() for line in _refusals(group))
        return "\n\n".join(filter(None, [table, refusals, self._verdict()]))

    def _verdict(self) -> str:
        if not self.misfits:
            return f"Every launch fits on {', '.join(self._archs)}."
        kernels = ({x.kernel: None for x in self.misfits if x.arch == arch} for arch in self._archs)
        pairs = zip(self._archs, kernels, strict=True)
        return "\n".join(f"Does not fit on {arch}: {', '.join(names)}" for arch, names in pairs if names)


def _distinct(findings: Iterable[Finding]) -> list[Variant]:
    """Launches that are pruned differently share some of their configs."""
    return list({repr(variant): variant for finding in findings for variant in finding.variants}.values())


def _row(group: list[Finding]) -> list[str | None]:
    variants = _distinct(group)
    usages = [Usage(**x.usage) for x in variants if x.usage]
    names = sorted({name for usage in usages for name in usage.matrix_instructions})
    more = [f"{len(names) - _MOST_NAMES} more"] * (len(names) > _MOST_NAMES)
    return [
        group[0].kernel,
        group[0].arch,
        f"{sum(not x.refused for x in variants)}/{len(variants)}",
        _span([usage.registers for usage in usages]),
        _span([usage.spills for usage in usages]),
        _span([usage.shared for usage in usages]),
        _span([round(100 * usage.resident_warps / usage.most_warps) for usage in usages], "%"),
        ", ".join(names[:_MOST_NAMES] + more) or "-",
    ]


def _span(numbers: list[int], unit: str = "") -> str | None:
    return "-".join(map(str, sorted({min(numbers), max(numbers)}))) + unit if numbers else None


def _refusals(group: list[Finding]) -> Iterator[str]:
    """Those of a launch that cannot run come first, and of them the ones that end a tuning."""
    misfits, variants, first = [x for x in group if not x.fits], _distinct(group), group[0]
    refused = sorted((x for x in _distinct(misfits or group) if x.refused), key=lambda x: not x.is_fatal)
    if refused:
        fate = "does not fit on" if misfits else "loses configs on"
        yield f"{first.kernel} ({first.file}, line {first.line}) {fate} {first.arch}:"
    for variant in refused[:_MOST_REASONS]:
        reason = " ".join(str(variant.refused).split())
        yield f"  {': '.join(filter(None, [_label(variant, variants), reason]))}"
    if len(refused) > _MOST_REASONS:
        yield f"  and {len(refused) - _MOST_REASONS} more"


def _label(variant: Variant, variants: list[Variant]) -> str:
    """What tells it from the kernel's other variants, or else its options."""
    others = [x.arguments | x.options for x in variants if x.arguments]
    settings = (variant.arguments | variant.options).items()
    telling = [(name, value) for name, value in settings if any(x.get(name) != value for x in others)]
    return ", ".join(f"{name}={value}" for name, value in telling or variant.options.items())
