"""Fixtures that turn a few lines of kernel code into a launch, or into IR."""

import pytest
import terrazzo.language as tl
from terrazzo import ir
from terrazzo.frontend import build_function
from terrazzo.plugin import Capabilities, Options
from terrazzo.testing.conformance.snippets import define
from terrazzo.testing.conformance.subject import Subject


@pytest.fixture
def subject(mode):
    """Our own targets lack nothing, so no case may be passed over."""
    return Subject(lambda kernel, *args, **kwargs: kernel.run(*args, **kwargs), Capabilities())


@pytest.fixture
def build():
    """`build(code, **signature)`: the verified IR of a kernel whose parameters have these types."""

    def run(code, names=None, **signature):
        settings = {key: signature.pop(key) for key in ("capabilities", "semantic_class") if key in signature}
        kernel = define(signature, code, names)
        types = [tl.str_to_ty(x) if isinstance(x, str) else tl.constexpr_type(x) for x in signature.values()]
        function = build_function(
            kernel, types, name="kernel", divisibility={}, options=Options(), **settings
        )
        ir.verify(function)
        return function

    return run
