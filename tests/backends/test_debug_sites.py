"""The table through which generated code names its prints and assertions."""

import json

from terrazzo.errors import Span
from terrazzo.plugin import DebugSites

SPAN = Span("kernel.py", 7, caller=Span("caller.py", 3))


def test_assertions_survive_the_cache_and_are_numbered_once():
    sites = DebugSites(metadata := {})
    assert [sites.add_assertion(message, SPAN) for message in ("a", "b", "a")] == [1, 2, 1]
    assert DebugSites(json.loads(json.dumps(metadata))).assertion(2) == ("b", SPAN)


def test_a_bundle_that_numbers_its_assertions_with_its_prints():
    records = [{"attrs": attrs, "operands": [], "span": SPAN} for attrs in ({"prefix": ""}, {"message": "b"})]
    error = DebugSites(json.loads(json.dumps({"debug_sites": records}))).failure(2, (4, 0, 0))
    assert (error.message, error.span) == ("device assertion failed in program (4, 0, 0): b", SPAN)
