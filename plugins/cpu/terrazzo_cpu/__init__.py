"""The CPU plugin."""
