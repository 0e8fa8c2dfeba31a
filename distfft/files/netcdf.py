"""netCDF's conventions: the attributes that pack a dataset's numbers, or mark some of them as missing."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft import DistFFTError
from distfft.files.conversion import convert

# What netCDF leaves in unwritten elements of a variable that has no _FillValue.
DEFAULT_FILLS = {
    "f4": 15 * 2.0**119,
    "f8": 15 * 2.0**119,
    **{f"i{size}": -(2 ** (8 * size - 1)) + size // 8 + 1 for size in (2, 4, 8)},
    **{f"u{size}": 2 ** (8 * size) - size // 8 - 1 for size in (2, 4, 8)},
}
SCALING = ("scale_factor", "add_offset")
# These are compared with the values before scaling.
_MARKS = ("_FillValue", "missing_value", "valid_range", "valid_min", "valid_max")

# The attributes that a dataset has, each as an array of numbers.
Conventions = dict[str, NDArray[Any]]


def conventions_of(dataset: Any) -> Conventions:
    """Reads the attributes that change what a dataset's numbers mean. Marks get the type of `as_numbers`."""
    dtype, attributes = dataset.dtype, dataset.attrs
    rules = {rule: np.ravel(attributes[rule]) for rule in (*SCALING, *_MARKS) if rule in attributes}
    if (fill := DEFAULT_FILLS.get(dtype.str[1:])) and dataset.fillvalue == fill:
        rules.setdefault("_FillValue", np.array([fill], dtype))
    is_unsigned = dtype.kind == "i" and "true" in str(attributes.get("_Unsigned")).lower()
    for rule, given in list(rules.items()):
        with suppress(ValueError, TypeError):
            given = given.astype(float) if given.dtype.kind in "SUO" else given
        has_size = rule == "missing_value" or given.size == (2 if rule == "valid_range" else 1)
        if given.dtype.kind in "SUO" or not has_size:
            if rule in SCALING:
                raise DistFFTError(f"{dataset.file.filename}:{dataset.name} has a meaningless {rule}, {given}")
            del rules[rule]  # it marks nothing, as a missing_value of "none" does
            continue
        if given.dtype.names:
            given = convert(given, np.dtype(complex))
        elif rule in _MARKS and dtype.kind == "f":
            with np.errstate(over="ignore"):  # a mark is often given in more digits than the data has
                given = given.astype(dtype)
        elif rule in _MARKS and is_unsigned:
            given = _unsigned(given.astype(dtype))
        rules[rule] = given
    if is_unsigned:
        rules["_Unsigned"] = np.ones(1)
    return rules


def as_numbers(packed: NDArray[Any], rules: Conventions) -> NDArray[Any]:
    """The stored values before scaling, with pairs as complex numbers and `_Unsigned` integers as unsigned."""
    if packed.dtype.names:
        return convert(packed, np.dtype(complex))
    return _unsigned(packed) if "_Unsigned" in rules else packed


def missing(values: NDArray[Any], rule: str, given: NDArray[Any]) -> NDArray[np.bool] | None:
    """Where one attribute marks the values as missing, or None if it is no mark."""
    match rule:
        case "_FillValue" | "missing_value":
            return np.isin(values, given) | (np.isnan(given).any() and np.isnan(values))
        case "valid_min":
            return values < given[0]
        case "valid_max":
            return values > given[0]
        case "valid_range":
            return (values < given[0]) | (values > given[1])
    return None


def scaled(values: NDArray[Any], rules: Conventions) -> NDArray[Any]:
    """Applies `scale_factor` and `add_offset`, in double. An overflow is a FloatingPointError."""
    if rules.keys().isdisjoint(SCALING):
        return values
    wide = values.astype(np.promote_types(values.dtype, np.float64))
    with np.errstate(over="raise"):
        return wide * rules.get("scale_factor", [1])[0] + rules.get("add_offset", [0])[0]


def _unsigned(values: NDArray[Any]) -> NDArray[Any]:
    return values.view(values.dtype.str.replace("i", "u"))
