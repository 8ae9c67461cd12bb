"""A write in a forked process, with a fault at a chosen call into the operating system."""

import errno
import io
import itertools
import os
import signal
import sys
import threading
import traceback

from lora_bridge import LoraBridgeError

NEED_SPACE = {"mkdir", "write", "pwrite", "fsync"}
CHANGE_FILES = NEED_SPACE | {"open", "flock", "rename", "unlink", "rmdir"}
NO_FAULT, RECOVERED, REFUSED, INTERRUPTED, CRASHED = range(5)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def with_fault(write, fault, at, calls=CHANGE_FILES):
    """How `write` ends if `fault` strikes just before call number `at`: one of the above, or minus a signal."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    counter, struck, ending = itertools.count(), [], CRASHED

    def watch(frame, event, function):
        if event != "c_call" or function.__name__ not in calls or type(function.__self__) in (io.BytesIO, io.StringIO):
            return
        if next(counter) == at:
            struck.append(function)
            fault()

    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(60)
        threading.setprofile(watch)
        sys.setprofile(watch)
        write()
        ending = RECOVERED if struck else NO_FAULT
    except LoraBridgeError:
        ending = REFUSED
    except KeyboardInterrupt:
        ending = INTERRUPTED
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(ending)
