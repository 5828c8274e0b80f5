"""A forked child has none of a back end's threads. Using or freeing what it inherited would wait for them forever."""

import ctypes
import os
import weakref

from fewstep.errors import FewstepError
from fewstep.stages.executor import Executor

_WAY_OUT = "Call `fewstep.load` only in the child, or start it with multiprocessing's 'spawn' method."

_open = weakref.WeakSet[Executor]()
_inherited: list[Executor] = []
# CUDA and JAX start once for a whole process, so a child cannot start them again. By back end, the process that did.
_started_by: dict[str, int] = {}


def register(executor: Executor) -> None:
    _open.add(executor)
    if (executor.backend.name, executor.backend.device) != ("onnxruntime", "cpu"):
        _started_by.setdefault(executor.backend.name, os.getpid())


def is_inherited(executor: Executor) -> bool:
    return executor in _inherited


def require_own(executor: Executor) -> None:
    if is_inherited(executor):
        raise FewstepError(f"This pipeline was loaded before the process forked, and does not survive that. {_WAY_OUT}")


def require_startable() -> None:
    for name, process in _started_by.items():
        if process != os.getpid():
            raise FewstepError(f"This process was forked after {name} had started, which cannot run here. {_WAY_OUT}")


def _never_free_inherited() -> None:
    for executor in _open:
        _inherited.append(executor)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(executor))  # or the interpreter would free it as it exits


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_free_inherited)
