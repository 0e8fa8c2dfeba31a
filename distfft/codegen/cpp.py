"""The C++ around a user's callback.

The user's text goes last and into a namespace of its own, so that neither its macros nor its names meet ours.
"""

import re
from functools import cache
from importlib.resources import files

from distfft.callbacks.expression import CppCode
from distfft.geometry.dtypes import DType, computed_as, part_of

_PARTS = {2: "rocfft_fp16", 4: "float", 8: "double"}
# What the prelude stands in for.
_VENDOR_HEADER = re.compile(
    r'^[ \t]*#[ \t]*include[ \t]*[<"](hip/|hipfft|rocfft|cuda|cuComplex|cufft).*$', re.MULTILINE
)


def declaration(code: CppCode) -> str:
    """Declares `::distfft_load` or `::distfft_store`, which take and give the computed type."""
    value = computed_as(code.element).name
    common = "int64 distfft_buffer, int64 distfft_offset, int64 distfft_data, int64 distfft_function"
    if code.direction == "load":
        return f"__device__ inline {value} distfft_load({common})"
    return f"__device__ inline Nothing distfft_store({common}, {value} distfft_value)"


def definition(code: CppCode) -> str:
    """Defines that function, with the user's source before it."""
    space, value = f"distfft_predefined::{code.direction}_types", computed_as(code.element).name
    element, loads = f"{space}::Tdata", code.direction == "load"
    if code.source is None:
        pointer = (
            f"{element} (*)(void*, size_t, void*, void*)"
            if loads
            else f"void (*)(void*, size_t, {element}, void*, void*)"
        )
        function = f"({pointer})distfft_function"
    else:
        function = function_in(code.direction)
    call = (
        f"distfft_calls::{code.direction}<{element}, {code.itemsize}>({function}, (void*)distfft_buffer, distfft_offset"
    )
    if loads:
        body = f"return distfft_calls::computed<{value}>({call}, (void*)distfft_data));"
    else:
        body = f"{call}, distfft_calls::stored<{element}>(distfft_value), (void*)distfft_data); return {{}};"
    users = users_namespace(code.direction, code.source or "", code.element, finder(code.symbol) * bool(code.source))
    return f"{users}\n{declaration(code)} {{ {body} }}"


def finder(symbol: str) -> str:
    """Defines a function that returns the user's. It stands in the user's namespace, where templates can be named."""
    return f"INLINE auto distfft_named() {{ return distfft_calls::Resolve<Tdata>::of(user::{symbol}); }}"


def function_in(name: str) -> str:
    return f"distfft_predefined::{name}_types::user::distfft_named()"


def with_types(source: str, element: DType) -> str:
    """Returns source whose `Tdata` no longer follows the side on which it is used."""
    return f'{_typedefs(element)}\n#line 1 "callback"\n' + source.removeprefix("\ufeff")


def _typedefs(element: DType) -> str:
    part = _PARTS[part_of(element).itemsize]
    data = f"rocfft_complex<{part}>" if computed_as(element).kind == "c" else part
    return f"typedef {part} Treal; typedef {data} Tdata, Trocfft;"


def users_namespace(name: str, source: str, element: DType, tail: str) -> str:
    # One file may hold the load and the store function, and is then compiled twice.
    text = re.sub(r'extern\s*"C"', 'extern "C++"', _VENDOR_HEADER.sub("", source.removeprefix("\ufeff")))
    return (
        f"namespace distfft_predefined {{ namespace {name}_types {{\n"
        f"{_typedefs(element)}\n"
        f'namespace user {{\n#line 1 "callback"\n{text}\n\n#line 1 "distfft"\n{tail}\n}} }} }}'
    )


def device_source(*parts: str) -> str:
    """Returns the parts after all that a callback finds predefined."""
    return "\n".join([header("codegen/numerics"), header("codegen/prelude"), *parts])


def reads_files(text: str) -> bool:
    """Whether compiling this source, or with these options, may depend on a file."""
    joined = text.replace("\\\r\n", "").replace("\\\n", "")
    return bool(re.search(r"include|(import|embed|imacros)\b", joined))


@cache
def header(path: str) -> str:
    """Returns the text of one of the package's C++ headers."""
    return files("distfft").joinpath(f"{path}.hpp").read_text()
