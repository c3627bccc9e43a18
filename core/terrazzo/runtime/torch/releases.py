"""All that differs between PyTorch 2.9 and 2.14, each found by testing for the feature.

Parts of PyTorch's compiler are imported on use, since this module may be imported in the middle of them.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import _prims_common

from terrazzo.runtime.torch.hooks import replace


def _first(owner: Any, *names: str) -> Any:
    """The attribute with the first of `names` that `owner` has."""
    return getattr(owner, next((name for name in names if hasattr(owner, name)), names[0]))


def break_graph(explanation: str, hint: str) -> None:
    """In 2.9, `unimplemented` takes only a message."""
    from torch._dynamo import exc

    unimplemented = _first(exc, "unimplemented_v2", "unimplemented")
    unimplemented(gb_type="terrazzo launch", context="", explanation=explanation, hints=[hint])


def source_name(source: Any) -> str:
    """The Python expression for an input of Dynamo's graph. It is a method in 2.9."""
    return source.name() if callable(source.name) else source.name


def guarded_value(builder: Any, source: Any) -> Any:
    """The input's value while Dynamo builds its guards. 2.9 evaluates the source's name."""
    return builder.get(source.name() if callable(source.name) else source)


def size_hint(size: Any) -> int:
    """The value of a size in the present trace, or a guess if it depends on data. It adds no guard."""
    from torch.fx.experimental import symbolic_shapes

    if hasattr(symbolic_shapes, "optimization_hint"):  # from 2.12 on
        return symbolic_shapes.optimization_hint(size)
    return size.node.require_hint(fallback=4096) if isinstance(size, torch.SymInt) else size


def is_dense(tensor: Any) -> bool:
    """Whether the tensor is known to have neither gaps nor overlaps. 2.11 renamed this."""
    names = "is_non_overlapping_and_dense_or_false", "is_non_overlapping_and_dense"
    return _first(_prims_common, *names)(tensor)


def register_ordered_effect(operator: Any) -> None:
    """Have graphs keep each call of `operator`, in its order. 2.10 renamed the enum."""
    from torch._higher_order_ops import effects

    effects._register_effectful_op(operator, _first(effects, "EffectType", "_EffectType").ORDERED)
    # This node ends the chain of effects. 2.9 would drop it as dead code, and the chain with it.
    torch.fx.node.has_side_effect(torch.ops.prims._sink_tokens.default)


def allow_backward_effects(partitioners: Any) -> None:
    """2.10 confines to the forward pass each effect with no tag, like those of a custom backward function."""
    if not hasattr(partitioners, "force_save_effectful_ops"):
        is_effect = partitioners.is_with_effects
        partitioners.is_with_effects = lambda node: is_effect(node) and "partitioner_tag" in node.meta


def keep_from_dead_code(node_kind: Any) -> None:
    """Mark a higher-order operator as having a side effect. 2.10 and 2.11 ignore the public mark on those."""
    torch.fx.node.has_side_effect(node_kind)
    utils = torch._library.utils
    if (is_impure := getattr(utils, "is_impure", None)) and not is_impure(node_kind):
        utils.is_impure = lambda target, **keywords: target is node_kind or is_impure(target, **keywords)


def write_calls(operator: Any, write: Callable[[Any, Callable[[str], None]], None]) -> None:
    """Have `write(node, write_line)` generate Inductor's calls of `operator`.

    Before 2.11 there is no such hook, and the generated code calls the operator itself.
    """
    try:
        from torch._inductor.codegen import custom_extern_kernel_codegen as custom
    except ImportError:
        return
    custom.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}"] = custom.CustomCodegen(write)


def print_choices() -> None:
    """Let Inductor write a `torch.sym_ite` as Python. 2.9 would write SymPy's `Piecewise`."""
    from torch.utils._sympy.printers import PythonPrinter

    def choice(printer: Any, piecewise: Any) -> str:
        *cases, (otherwise, _) = ([printer.doprint(part) for part in case] for case in piecewise.args)
        return f"({''.join(f'{value} if {test} else ' for value, test in cases)}{otherwise})"

    if not hasattr(PythonPrinter, "_print_Piecewise"):
        PythonPrinter._print_Piecewise = choice


def answer_written_tensors(wrap: ModuleType, written: Callable[..., list[str]]) -> None:
    """Have `written(kernel, arguments, descriptors)` tell PyTorch's node for a Triton kernel what it writes.

    From 2.12 on, PyTorch asks what the kernel reads as well.
    """

    def accessed(kernel: Any, arguments: dict[str, Any], descriptors: dict[str, Any]) -> Any:
        from torch._inductor.dependencies import ReadWrites, StarDep
        from torch._inductor.ir import TensorBox
        from torch.utils._ordered_set import OrderedSet

        tensors = [name for name, value in arguments.items() if isinstance(value, torch.Tensor | TensorBox)]
        reads = OrderedSet(map(StarDep, tensors))
        writes = OrderedSet(map(StarDep, written(kernel, arguments, descriptors)))
        return wrap.TensorAccesses(ReadWrites(reads, writes, OrderedSet()), can_fuse_epilogue=False)

    if hasattr(wrap, "identify_mutated_tensors"):
        replace(wrap, identify_mutated_tensors=written)
    else:
        replace(wrap, identify_accessed_tensors=accessed)
