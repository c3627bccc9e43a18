"""The tables of docs/knobs.md come from the definitions. Run this file to write them again."""

from pathlib import Path

from terrazzo import knobs
from terrazzo.knobs import definitions

PAGE = Path(__file__).parents[2] / "docs" / "knobs.md"
MARK = "<!-- The rest is written by tests/runtime/test_knobs_page.py. -->\n"


def current_page():
    groups = {name: g for name, g in knobs.groups().items() if type(g).__module__ == definitions.__name__}
    active, hooks, inert = [], [], []
    for group_name, group in groups.items():
        for name, knob in group.knob_descriptors.items():
            if knob.inert:
                inert.append(f"| `{group_name}.{name}` | `{knob.key}` |")
                continue
            default = "" if knob.default in (None, "") else f"`{knob.to_text(knob.default)}`"
            choices = f" Takes {knob.accepts}." if getattr(knob, "choices", ()) else ""
            active.append(
                f"| `{group_name}.{name}` | `{knob.variables[0]}` | {default} | {knob.doc}{choices} |"
            )
        hooks += [f"| `{group_name}.{name}` | {hook.doc} |" for name, hook in group.hook_descriptors.items()]
    lines = [
        *["", "## Settings", "", "| Knob | Variable | Default | Meaning |", "|---|---|---|---|", *active],
        *["", "## Hooks", "", "| Hook | Called as |", "|---|---|", *hooks],
        *["", "## Accepted, with no effect", "", "| Knob | Variable |", "|---|---|", *inert, ""],
    ]
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "\n".join(lines)


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == current_page(), f"run `python {__file__}`"


if __name__ == "__main__":
    PAGE.write_text(current_page())
