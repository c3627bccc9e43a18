"""Fitting arguments to a kernel that is compiled already, whose signature decides how they are read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.host.locks import unforked
from terrazzo.plugin import Driver
from terrazzo.runtime.arguments.paths import argument_name
from terrazzo.runtime.arguments.placement import Placement, slots
from terrazzo.runtime.arguments.tensors import is_tensor_type
from terrazzo.runtime.driver import device_running
from terrazzo.runtime.relaunch.options import require_options
from terrazzo.runtime.relaunch.signature import ABSENT, Misfit, Signature, WrongArgument
from terrazzo.runtime.replay import Shortcut

if TYPE_CHECKING:
    from terrazzo.runtime.kernel import CompiledKernel


class Relauncher:
    """Both ways to bind give the placement, the flat values, and an argument for each parameter."""

    def __init__(self, kernel: CompiledKernel) -> None:
        src, declared = kernel.src, Signature.of(kernel)
        # The kernel has one value of each constexpr, so one that is left out means that and not its default.
        parameters = [p._replace(default=ABSENT) if p.is_constexpr else p for p in declared.parameters]
        self._signature = Signature(declared.name, parameters, declared.fields)
        self._target, self._options = kernel.metadata.target, kernel._options
        everything = range(len(parameters))
        self._constexprs = [index for index in everything if parameters[index].is_constexpr]
        variables = [index for index in everything if (index,) not in src.constants]
        not_constexprs = [
            index for index in everything if index in variables or index not in self._constexprs
        ]
        #: The constants that a list of arguments leaves out, with their positions, by its length.
        self._omitted = {
            len(given): [(index, src.constants[index,]) for index in everything if index not in given]
            for given in (variables, not_constexprs, everything)
        }
        self._placements: dict[tuple[Any, ...], Placement] = {}
        #: For the calls that `bind` takes with no keywords, and for those of `bind_trusted`.
        self.shortcut, self.trusted_shortcut = Shortcut(), Shortcut()

    def __reduce__(self) -> tuple[Any, ...]:
        """As None: devices cannot leave the process, and PyTorch pickles a kernel's whole `__dict__`."""
        return type(None), ()

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Placement, list[Any], Sequence[Any]]:
        """As `@jit` does, refusing what it would compile another kernel for."""
        signature = self._signature
        try:
            if kwargs and self._target and (names := kwargs.keys() - signature.arg_names):
                require_options(self._target, self._options, {name: kwargs[name] for name in names})
            try:
                parts, values, arguments, _ = signature.bind(args, kwargs)
            except Misfit as misfit:
                if kwargs or not self._is_short_form(args, misfit):
                    raise
                parts, values, arguments, _ = signature.fit(self._complete(args), {})
        except WrongArgument as wrong:
            demand = f"must be {wrong.wanted}" + f", not {wrong.given}" * bool(wrong.given)
            problem = demand if wrong.wanted else f"is {wrong.given}"
            raise ValueError(
                f"argument {wrong.name!r} of {signature.name} {problem}: it was compiled as {signature}. "
                "Launch the @jit function, which compiles what is needed"
            ) from None
        except Misfit as misfit:
            raise TypeError(f"cannot launch the compiled kernel {signature.name}: {misfit}") from None
        return self._placements.get(parts) or self._place(parts), values, arguments

    def _is_short_form(self, args: Sequence[Any], misfit: Misfit) -> bool:
        """Whether a call that `@jit` could not have meant is to be read as `bind_trusted` reads it."""
        if not isinstance(misfit, WrongArgument):
            return True
        if any(parameter.is_variadic for parameter in self._signature.parameters):
            return len(args) == len(self._signature.parameters) and isinstance(args[-1], tuple)
        skips_a_constexpr = any(is_tensor_type(type(args[at])) for at in self._constexprs if at < len(args))
        return skips_a_constexpr and len(args) in self._omitted

    def bind_trusted(self, args: Sequence[Any]) -> tuple[Placement, list[Any], Sequence[Any]]:
        """Callers pass every argument, or leave out the constexpr parameters, or leave out all constants."""
        if len(args) != len(self._signature.arg_names):
            args = self._complete(args)
        parts, values, _, _ = self._signature.read(*args)
        return self._placements.get(parts) or self._place(parts), values, args

    @unforked()
    def record(self, kernel: CompiledKernel, at: Placement, args: Sequence[Any], is_trusted: bool) -> None:
        """Have native code replay a launch that has just been made, if it can."""
        from terrazzo.runtime.relaunch.recording import record_relaunch

        def python_path(grid: Any, /, *args: Any) -> None:
            bound = self.bind_trusted(args) if is_trusted else self.bind(args, {})
            kernel.launch(grid, *bound, hooks=() if is_trusted else None)
            if shortcut.is_due():
                self.record(kernel, bound[0], args, is_trusted)

        shortcut = self.trusted_shortcut if is_trusted else self.shortcut
        # A trusted call names its stream, and native code takes the current one.
        has_streams = at.device and type(at.device.driver).get_current_stream is not Driver.get_current_stream
        if not (is_trusted and has_streams) and (positions := self._positions(args, is_trusted)) is not None:
            shortcut.add(lambda: record_relaunch(kernel, at, self._signature, positions, args), python_path)

    def _positions(self, args: Sequence[Any], is_trusted: bool) -> list[int] | None:
        """Of the parameters that `args` are for. None if other values might be read in another way."""
        names = self._signature.arg_names
        if any(parameter.is_variadic for parameter in self._signature.parameters):
            return None
        if is_trusted or len(args) == len(names):
            return [k for k in range(len(names)) if k not in dict(self._omitted[len(args)])]
        try:
            self._signature.bind(args, {})
        except Misfit:
            return None
        return [*map(names.index, self._signature.positional_names(len(args), ())[: len(args)])]

    def _complete(self, args: Sequence[Any]) -> list[Any]:
        if len(args) not in self._omitted:
            counts = " or ".join(map(str, sorted(self._omitted)))
            raise TypeError(
                f"the compiled kernel {self._signature.name} takes {counts} arguments, not {len(args)}"
            )
        complete = list(args)
        for index, value in self._omitted[len(args)]:
            complete.insert(index, value)
        return complete

    def _place(self, parts: tuple[Any, ...]) -> Placement:
        signature, types = self._signature, {path: spec.type for _, path, spec in slots(parts)}
        for path, form in signature.typed.items():
            if types.get(path) != form.type:
                name = argument_name(signature.arg_names, path)
                raise ValueError(f"argument {name!r} of {signature.name} must be {form.type}")
        at = Placement(signature.name, signature.arg_names, parts, interpret=self._target is None)
        if self._target and not at.device:
            at.settle_on(device_running(self._target))
        self._placements[parts] = at
        return at
