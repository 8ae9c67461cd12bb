"""A server holds one model for the life of a process, and may crash on it. So each gets a forked child."""

import multiprocessing
import os
import signal
import sys
import traceback

_SECONDS = 300


class Failed(Exception):
    """The child raised an error, or died."""


def _ends(text):
    """A rank's error has a traceback, whose last line is the cause."""
    return text if len(text) <= 400 else f"{text[:100]} … {text[-300:]}"


def in_a_child(function, *arguments):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    sys.stdout.flush()
    if not (child := os.fork()):
        try:
            sender.send((function(*arguments), None))
        except BaseException as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{os.path.basename(place.filename)}:{place.lineno}"
            sender.send((None, _ends(" ".join(f"{where}: {error!r}".split()))))
        finally:
            sys.stdout.flush()
            os._exit(0)
    sender.close()
    try:
        if not receiver.poll(_SECONDS):  # which says nothing of the model, so no row may be written from it
            raise TimeoutError(f"{function.__name__}{arguments} hangs")
        result, error = receiver.recv()
    except EOFError:
        result, error = None, "it died"
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    if error:
        raise Failed(error)
    return result
