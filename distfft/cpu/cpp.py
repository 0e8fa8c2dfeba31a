"""Compiles C++ callbacks with the system's compiler."""


def host_library(body): ...
