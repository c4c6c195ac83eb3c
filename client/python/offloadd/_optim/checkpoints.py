"""An optimizer's save() and load(). Both run on the call thread."""

import ctypes
import logging
import threading
from concurrent.futures import Future

from .._errors import ConfigError
from .._job.job import Job
from .._library import capi
from .core import Core
from .kept import path_of


def save(core: Core, folder: object, wait: bool) -> Future[None] | None:
    if (job := core.job_between_passes()) is None:
        raise ConfigError("there is nothing to save: no parameter is trainable")
    core.gradients.before_save()
    with job.handle.agreeing(capi.SAVE, spans_model=True):
        path = path_of(folder, "folder")
        job.refresh()
        settings = core.step_options(core.record.last.extra, stepping=False)
    if not wait:
        return _save_in_background(job, path, settings)
    job.handle.call("save", path, settings, None)
    return None


def load(core: Core, folder: object) -> None:
    if (job := core.job_between_passes()) is None:
        raise ConfigError("there is nothing to load into: no parameter is trainable")
    with job.handle.agreeing(capi.LOAD, spans_model=True):
        core.check_not_averaged("load()")
        path = path_of(folder, "folder")
        job.follow_moves()
    job.load(path)
    core.gradients.discard()
    core.take_restored(job)


def _save_in_background(job: Job, folder: bytes, settings: capi.StepOptions) -> Future[None]:
    saving = ctypes.c_void_p()
    job.handle.call("save", folder, settings, saving)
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
