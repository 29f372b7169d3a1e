"""Letting a stored run go on under a script that a new run would be refused for."""

from contextvars import ContextVar

LENIENT = ContextVar("oarlock_lenient", default=False)
"""True in a run that the first release began, which refused none of these: two mappers without a
seed, `hash` of text in a worker process, and a handler whose state no checkpoint can reach.
"""
