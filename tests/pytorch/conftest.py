# Its own conftest imports torch, which may be missing. `test_programs.py` runs it.
collect_ignore = ["programs"]
