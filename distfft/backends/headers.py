"""The C++ that generated code is put together from."""

from functools import cache
from importlib.resources import files


@cache
def header(path: str) -> str:
    return files(__package__).joinpath(f"{path}.hpp").read_text()
