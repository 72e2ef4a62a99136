"""numba with our settings, and the unaligned memory access that it lacks. Nothing checks bounds."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core import cgutils, types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., Any])


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """A cache on a disk that may be full, or hold another user's files."""

    def load_overload(self, *args: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(*args)
        return None

    def save_overload(self, *args: Any) -> None:
        with suppress(OSError):
            super().save_overload(*args)


def compiled(function: F) -> F:
    """Compile at the first call. Where no folder can be written, each process does so anew."""
    dispatcher = numba.njit(nogil=True)(function)
    with suppress(RuntimeError):  # numba found no folder for it
        dispatcher._cache = _OptionalCache(function)
    return cast(F, dispatcher)


def _pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any, to: Any) -> Any:
    start = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(start, [at]), context.get_value_type(to).as_pointer())


def _loader(width: Any) -> Any:
    def load(_: Any, data: Any, at: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            value = builder.load(_pointer(context, builder, data, args[0], args[1], width), align=1)
            return context.cast(builder, value, width, types.int64)

        return types.int64(data, types.int64), generate

    return intrinsic(load)


def _storer(width: Any) -> Any:
    def store(_: Any, data: Any, at: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            narrow = context.cast(builder, args[2], types.int64, width)
            builder.store(narrow, _pointer(context, builder, data, args[0], args[1], width), 1)

        return types.void(data, types.int64, types.int64), generate

    return intrinsic(store)


def _copy(_: Any, target: Any, to: Any, source: Any, start: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        into = _pointer(context, builder, target, args[0], args[1], types.uint8)
        out_of = _pointer(context, builder, source, args[2], args[3], types.uint8)
        cgutils.raw_memcpy(builder, into, out_of, args[4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), generate


def _trailing_zeros(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.int64), generate


load16, load32, load64 = _loader(types.uint16), _loader(types.uint32), _loader(types.int64)
store16, store32 = _storer(types.uint16), _storer(types.uint32)
copy_bytes: Any = intrinsic(_copy)
trailing_zeros: Any = intrinsic(_trailing_zeros)
