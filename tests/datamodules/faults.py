"""What native code can do to a process."""

import ctypes
import faulthandler
import resource


def hang():
    ctypes.PyDLL(None).sleep(600)  # PyDLL keeps the GIL, as decord does.


def crash():
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)
