"""Inside `torch.compile`, the program sees the same GPU."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch

from terrazzo.compat._torch.cuda.callers import is_program
from terrazzo.compat._torch.cuda.queries import DISGUISES, ORIGINALS
from terrazzo.compat._torch.cuda.sides import CPU


def adapt_rules(trace_rules: ModuleType) -> None:
    """Have our answers traced as any Python would be, with no rule of Dynamo's own for them."""
    from terrazzo.compat._torch.cuda.api import ANSWERS, FOR_ALL

    for rules in trace_rules.torch_name_rule_map:
        for module, answers in (*ANSWERS.items(), *FOR_ALL.items()):
            for name in answers:
                for home in (module.__name__, getattr(getattr(module, name, None), "__module__", None)):
                    rules.pop(f"{home}.{name}", None)


def adapt_interface(interfaces: ModuleType) -> None:
    """Our streams and events are plain objects, which need no place in a graph."""
    for name in ("Stream", "Event"):
        delattr(interfaces.CudaInterface, name)


def adapt_classes(variables: ModuleType) -> None:
    """Dynamo would put a call that makes a stream or an event into the graph."""
    owner = variables.UserDefinedClassVariable
    in_graph, ours = owner._in_graph_classes, {torch.cuda.Stream, torch.cuda.Event, torch.Stream, torch.Event}
    owner._in_graph_classes = staticmethod(functools.cache(lambda: in_graph() - ours))


def adapt_tensors(variables: ModuleType) -> None:
    """Every traced tensor seems to the program to be on the GPU."""
    variables.all_tensor_attrs.update(ORIGINALS)
    for name, answer in DISGUISES.items():
        truth = getattr(variables.TensorVariable, f"method_attr_{name}", lambda self, tx: None)

        def attribute(self: Any, tx: Any, truth: Any = truth, answer: Any = answer) -> Any:
            if self.device == CPU and is_program(tx.output.current_tx.f_globals):
                return variables.VariableTracker.build(tx, answer)
            return truth(self, tx)

        setattr(variables.TensorVariable, f"method_attr_{name}", attribute)
