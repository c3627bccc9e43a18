"""A module for each feature. Every function in one whose name starts with `test_` is a case.

A case needs no pytest, and compares with Python or NumPy. It names what it wants among its parameters: `rng`,
or a method of `Subject`. One that needs a type or an op which the target lacks is passed over as a whole.
"""
