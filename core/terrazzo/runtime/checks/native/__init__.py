"""The monitor's native code. `entries` has what is called from outside."""
