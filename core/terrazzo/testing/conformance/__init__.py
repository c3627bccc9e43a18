"""The conformance suite: what any target must compute. `terrazzo conform` is its only public face.

`cases` has a module for each feature, and `catalog` lists what is in them. A case reaches the target through
a `subject`. The `runner` has `worker` processes run the cases, so that a back end may crash or hang.
"""

__all__: list[str] = []
