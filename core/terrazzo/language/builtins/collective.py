"""Reductions, scans, histograms, and functions that are applied to each element."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.ir import Block, OpKind, Type, ops
from terrazzo.language.builtins.coercion import listed
from terrazzo.language.builtins.core import ACTIVE, builtin_for, plain_builtin
from terrazzo.language.builtins.matmul import MatmulRules
from terrazzo.language.tile import tensor, tensor_method
from terrazzo.language.types import (
    dtype,
    int32,
)
from terrazzo.language.values import unwrap

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic


def _like(given: Any, results: Sequence[tensor]) -> Any:
    """A tuple if the user gave one, else the only result."""
    return tuple(results) if isinstance(given, list | tuple) else results[0]


class CollectiveRules:
    def _scalar_region(
        self: Semantic, fn: Any, types: Sequence[dtype], literal_types: Sequence[dtype] = ()
    ) -> tuple[Block, list[dtype]]:
        """A region that calls `fn` on scalars, and the types that it yields."""
        with self.builder.inside(Block([Type(type.ir) for type in types])) as block:
            returned = listed(unwrap(self.call(fn, list(map(tensor, block.args, types)))))
            for position, type in enumerate(literal_types[: len(returned)]):
                if isinstance(returned[position], int | float):
                    returned[position] = self.constant(returned[position], type)
            results = [self.to_tensor(value) for value in returned]
        if any(result.handle.shape for result in results):
            raise TypeError(f"a function of scalars must return scalars, not {results}")
        block.results = [result.handle for result in results]
        return block, [result.dtype for result in results]

    def _combine(
        self: Semantic, kind: OpKind, tiles: Sequence[tensor], axis: int, combine_fn: Any
    ) -> list[tensor]:
        types = [tile.dtype for tile in tiles]
        region, returned = self._scalar_region(combine_fn, types * 2, types)
        if returned != types:
            expected, found = (", ".join(map(str, each)) for each in (types, returned))
            raise TypeError(f"combine_fn must return the types that it combines, ({expected}), not ({found})")
        results = self.builder.create(kind, [tile.handle for tile in tiles], [region], axis=axis)
        return list(map(tensor, results, types))

    def reduce(self: Semantic, input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False) -> Any:
        """Fold an axis, or all if it is None, of a tile or a tuple of tiles, in any order."""
        tiles = self.broadcast(*listed(input))
        kept = list(tiles[0].handle.shape)
        if axis is None:
            tiles, axis, kept = [self.reshape(tile, [tile.numel]) for tile in tiles], 0, [1] * len(kept)
        else:
            axis = self.axis(axis, len(kept))
            kept[axis] = 1
        results = self._combine(ops.reduce, tiles, axis, combine_fn)
        return _like(input, [self.reshape(result, kept) for result in results] if keep_dims else results)

    def associative_scan(
        self: Semantic, input: Any, axis: Any, combine_fn: Any, reverse: bool = False
    ) -> Any:
        """Inclusive prefixes along an axis of a tile or a tuple of tiles. `combine_fn` need not commute."""
        tiles = self.broadcast(*listed(input))
        axis = self.axis(axis, len(tiles[0].handle.shape))

        def in_order(tiles: list[tensor]) -> list[tensor]:
            return [self.flip(tile, axis) for tile in tiles] if reverse else tiles

        return _like(input, in_order(self._combine(ops.scan, in_order(tiles), axis, combine_fn)))

    def histogram(self: Semantic, input: Any, num_bins: Any, mask: Any = None) -> tensor:
        """How many live elements of a row equal each of 0 to `num_bins - 1`."""
        input, mask = self.to_tensor(input), self.to_tensor(True if mask is None else mask)
        if len(input.handle.shape) != 1 or not input.dtype.is_int() or not mask.dtype.is_bool():
            raise TypeError(
                f"histogram needs a 1-d tile of integers and a boolean mask, not {input} and {mask}"
            )
        (bins,) = self.shape([num_bins])
        input = self.cast(input, int32) if input.dtype.int_bitwidth < 32 else input
        return self.emit(ops.histogram, int32, input, self.broadcast_to(mask, input.handle.shape), bins=bins)

    def map_elementwise(self: Semantic, fn: Any, args: Sequence[Any], pack: Any) -> Any:
        """With `pack`, `fn` takes that many neighbours of each argument in turn, and returns likewise."""
        if not args:
            raise TypeError("map_elementwise needs at least one tile")
        tiles, pack = self.broadcast(*args), operator.index(pack)
        shape, size = tiles[0].handle.shape, tiles[0].handle.type.size
        if pack < 1 or size % pack:
            raise ValueError(f"pack must divide the number of elements, {size}, but is {pack}")
        if pack > 1:
            groups = [self.reshape(tile, (size // pack, pack)) for tile in tiles]
            tiles = [self.take(group, 1, slice(lane, lane + 1)) for group in groups for lane in range(pack)]
        region, types = self._scalar_region(fn, [tile.dtype for tile in tiles])
        if len(types) % pack:
            raise ValueError(f"with pack={pack}, the function must return {pack} values for each result")
        results = list(
            map(tensor, self.builder.create(ops.map_, [tile.handle for tile in tiles], [region]), types)
        )
        if pack > 1:
            packs = [results[first : first + pack] for first in range(0, len(results), pack)]
            results = [
                self.reshape(self.emit(ops.concat, lanes[0].dtype, *lanes, axis=1), shape) for lanes in packs
            ]
        return results[0] if len(results) == 1 else tuple(results)

    def inline_asm(
        self: Semantic, text: str, constraints: str, args: Any, type: Any, pure: bool, pack: Any
    ) -> Any:
        types = [self.element_type(each) for each in listed(type)]
        if not (isinstance(text, str) and isinstance(constraints, str)):
            raise TypeError("the assembly and its constraints must be strings")
        if (pack := operator.index(pack)) < 1:
            raise ValueError(f"pack must be at least 1, but is {pack}")
        tiles = [tile.handle for tile in self.broadcast(*args)] if args else []
        results = self.assemble(text, constraints, tiles, tuple(each.ir for each in types), bool(pure), pack)
        return _like(type, list(map(tensor, results, types)))

    def extern_elementwise(
        self: Semantic,
        args: Sequence[Any],
        symbols: Mapping[tuple[dtype, ...], tuple[str, dtype]],
        pure: bool,
    ) -> tensor:
        tiles = self.broadcast(*args) if args else []
        given = tuple(tile.dtype for tile in tiles)
        if given not in symbols and tiles and not any(type.is_ptr() for type in given):
            tiles = self.promote(*args)
        if (entry := symbols.get(tuple(tile.dtype for tile in tiles))) is None:
            accepted = "; ".join(", ".join(map(str, types)) for types in symbols)
            raise TypeError(f"the external function takes ({accepted}), not ({', '.join(map(str, given))})")
        symbol, type = entry
        return self.emit(ops.extern, type, *tiles, symbol=symbol, dtypes=(type.ir,), pure=bool(pure))


dot = builtin_for(MatmulRules.dot, __name__)
dot_scaled = builtin_for(MatmulRules.dot_scaled, __name__)
reduce = tensor_method(builtin_for(CollectiveRules.reduce, __name__))
associative_scan = tensor_method(builtin_for(CollectiveRules.associative_scan, __name__))
histogram = tensor_method(builtin_for(CollectiveRules.histogram, __name__))


@plain_builtin
def map_elementwise(scalar_fn: Any, *args: Any, pack: int = 1, _semantic: Semantic = ACTIVE) -> Any:
    """Call a function of scalars, which may branch, for each element, or each group of `pack` elements."""
    return _semantic.map_elementwise(scalar_fn, args, pack)


@plain_builtin
def inline_asm_elementwise(
    asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int, _semantic: Semantic = ACTIVE
) -> Any:
    """Run the target's assembly on each group of `pack` elements. A tuple of types gives a tuple."""
    return _semantic.inline_asm(asm, constraints, args, dtype, is_pure, pack)


@plain_builtin
def extern_elementwise(
    lib_name: str,
    lib_path: str,
    args: Any,
    arg_type_symbol_dict: Any,
    is_pure: bool,
    _semantic: Semantic = ACTIVE,
) -> tensor:
    """Call an external function for each element. The dict maps argument types to `(symbol, result type)`."""
    return _semantic.extern_elementwise(args, arg_type_symbol_dict, is_pure)
