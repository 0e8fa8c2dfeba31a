"""Tells the calls of a plan and of its sides that a fused function is being traced, so that they are recorded."""

from contextvars import ContextVar
from typing import Any

TRACER: ContextVar[Any] = ContextVar("tracer", default=None)
