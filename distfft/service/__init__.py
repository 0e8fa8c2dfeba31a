"""A standing job that takes cases from a folder. Its clients need no MPI."""

from distfft.service.client import cancel, services, status, stop, submit, wait
from distfft.service.folder import Submission

__all__ = ["Submission", "cancel", "services", "status", "stop", "submit", "wait"]
