"""These tests need the plugin."""

import importlib.util

if importlib.util.find_spec("terrazzo_amd") is None:
    collect_ignore_glob = ["test_*.py"]
