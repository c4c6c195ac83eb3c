"""A save that goes on in the background, as a future."""

import ctypes
import logging
import threading
from concurrent.futures import Future

from .._job.job import Job
from .._library import capi


def start(job: Job, folder: bytes, settings: capi.StepOptions) -> Future[None]:
    saving = ctypes.c_void_p()
    job.call("save", folder, settings, saving)
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def wait() -> None:
        if status := capi.library().offload_save_wait(saving):
            error = capi.error_of(status)
            # The script may never look at the future.
            logging.getLogger("offloadd").error("offloadd: a checkpoint was not saved: %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    # Not a daemon thread, so that a script which ends still finishes its save.
    threading.Thread(target=wait, name="offloadd-save", daemon=False).start()
    return future
