"""Checked mode: every access is tested against the argument that its pointer came from, before it is made.

`instrument` marks the accesses, access recovery finds their structure, and `expand` turns the marks into
tests. The kernel gains a last parameter, the `table` that `launcher` fills in and `slow_path` reports into.
"""
