"""offload.h and binding_api.h, for ctypes. Calls release the GIL."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, ClassVar

import torch

from .._commands import NATIVE
from .._errors import CapacityError, ConfigError, DataLossError, Error, StorageError

ALL = -1
WOULD_BLOCK = -1
STEP, READ, ADD, SAVE, LOAD, RELEASE = range(1, 7)  # What ranks announce to each other.
SHARDED, DUPLICATE = 1, 2
DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}
STORAGES = {"ram": 0, "nvme": 1, "auto": 2}
STATE_FORMATS = {"fp32": 0, "bf16": 1, "compact": 2}
EARLY_UPDATES: dict[bool | str, int] = {"auto": 0, True: 1, False: 2}
AVERAGE = 7  # An offload_state.
FRESH, LIVE, CHECKPOINT = 0, 1, 2

ReduceScatter = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_int64, c_int32, c_void_p)
AllGather = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_int64, c_void_p)


class _Sized(ctypes.Structure):
    _fields_: ClassVar[tuple[tuple[str, Any], ...]] = (("struct_size", c_size_t),)

    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


class Collective(_Sized):
    _fields_ = (
        ("nccl_comm", c_void_p),
        ("rank", c_int32),
        ("size", c_int32),
        ("context", c_void_p),
        ("reduce_scatter", ReduceScatter),
        ("all_gather", AllGather),
    )


class Options(_Sized):
    _fields_ = (
        ("address", c_char_p),
        ("device", c_int32),
        ("device_index", c_int32),
        ("stream", c_void_p),
        ("data_parallel", POINTER(Collective)),
        ("model_parallel", POINTER(Collective)),
        ("bucket_elements", c_int64),
        ("timeout_seconds", c_double),
        ("accumulate", c_int32),
        ("watch_weights", c_int32),
        ("name", c_char_p),
        ("storage", c_int32),
        ("resume", c_int32),
        ("resume_folder", c_char_p),
        ("nvme_dir", c_char_p),
        ("optimizer", c_int32),
        ("pageable", c_int32),
        ("presharded", c_int64),
        ("cancel", POINTER(ctypes.c_int)),
        ("early_update", c_int32),
        ("state_format", c_int32),
        ("average", c_int64),
        ("average_decay", c_double),
    )


class Tensor(_Sized):
    _fields_ = (
        ("name", c_char_p),
        ("shape", POINTER(c_int64)),
        ("dimensions", c_int32),
        ("dtype", c_int32),
        ("grad_dtype", c_int32),
        ("group", c_int32),
        ("flags", c_int64),
        ("weights", c_void_p),
        ("alias", c_char_p),
        ("part_begin", c_int64),
        ("part_count", c_int64),
        ("part_ranges", POINTER(c_int64)),
        ("part_range_count", c_int64),
    )


class Group(_Sized):
    _fields_ = (
        ("lr", c_double),
        ("beta1", c_double),
        ("beta2", c_double),
        ("eps", c_double),
        ("weight_decay", c_double),
        ("l2_decay", c_int32),
        ("maximize", c_int32),
        ("no_bias_correction", c_int32),
        ("nesterov", c_int32),
        ("dampening", c_double),
        ("lr_decay", c_double),
        ("initial_sum", c_double),
    )


class StepOptions(_Sized):
    _fields_ = (
        ("groups", POINTER(Group)),
        ("group_count", c_int64),
        ("max_grad_norm", c_double),
        ("loss_scale", c_double),
        ("extra", POINTER(ctypes.c_char)),
        ("extra_bytes", c_int64),
        ("stream", c_void_p),
        ("overflowed", c_int64),
        ("notes", c_char_p),
        ("optimizer", c_int64),
    )


class StepResult(_Sized):
    _fields_ = (
        ("number", c_int64),
        ("skipped", c_int64),
        ("grad_norm", c_double),
        ("send_seconds", c_double),
        ("update_seconds", c_double),
        ("wait_seconds", c_double),
        ("early", c_double),
    )


# The arguments after the job.
_CALLS: dict[str, tuple[Any, ...]] = {
    "add": (POINTER(Tensor), c_int64, c_void_p),
    "expect": (POINTER(StepOptions),),
    "send": (c_int64, c_void_p, c_int32, c_void_p),
    "end_pass": (),
    "discard": (c_int64,),
    "step": (POINTER(StepOptions), POINTER(StepResult)),
    "wait": (c_int64, c_void_p),
    "synchronize": (),
    "last_step": (POINTER(StepResult),),
    "refresh": (c_void_p,),
    "rebind": (c_int64, c_void_p),
    "release": (c_int32, c_void_p),
    "reacquire": (c_void_p,),
    "show_average": (c_int32, c_void_p),
    "read": (c_int64, c_int32, c_void_p),
    "write": (c_int64, c_int32, c_void_p),
    "get_steps": (c_int64, POINTER(c_int64)),
    "set_steps": (c_int64, c_int64),
    "save": (c_char_p, POINTER(StepOptions), POINTER(c_void_p)),
    "save_wait": (),
    "load": (c_char_p, c_void_p),
    "restored": (POINTER(c_int32), POINTER(StepOptions)),
    "close": (),
    "detach": (),
    "private_try_send": (c_int64, c_void_p, c_int32, c_void_p),
    "private_try_await": (c_int64,),
    "private_await": (c_int64,),
    "private_watch_abandoned": (POINTER(ctypes.c_int),),
    "private_skip_scan": (c_int64,),
    "private_expect_only_when_told": (),
    "private_begin_writes": (),
    "private_end_writes": (POINTER(StepOptions),),
    "private_left_cleanly": (POINTER(c_int32),),
    "private_refuse_step": (c_int32, c_char_p, c_int32),
    "private_agree": (c_int32, c_int32, c_int32, c_char_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(NATIVE / "liboffload.so"))
    except OSError as error:
        raise Error(f"cannot load liboffload ({error}): install the package with pip") from error
    for name, arguments in _CALLS.items():
        getattr(loaded, f"offload_{name}").argtypes = (c_void_p, *arguments)
    loaded.offload_open.argtypes = (POINTER(Options), POINTER(Tensor), c_int64, POINTER(c_void_p))
    loaded.offload_private_refuse_open.argtypes = (POINTER(Options), c_int32, c_char_p)
    loaded.offload_private_check_betas.argtypes = (c_int32, c_int32, POINTER(StepOptions))
    loaded.offload_last_error.restype = loaded.offload_version.restype = c_char_p
    return loaded


def refusal_of(error: Exception | None) -> tuple[int, bytes]:
    """An error that Python has found on this rank, as the status and words for the others."""
    if error is None:
        return 0, b""
    lacks_memory = isinstance(error, (CapacityError, MemoryError, torch.OutOfMemoryError))
    status = 2 if lacks_memory else 7 if isinstance(error, StorageError) else 1
    words = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return status, words[:4000].encode(errors="backslashreplace")


def error_of(status: int) -> Error:
    """The exception for the call that has just failed on this thread."""
    kind = {1: ConfigError, 2: CapacityError, 4: DataLossError, 7: StorageError}.get(status, Error)
    return kind(library().offload_last_error().decode(errors="replace"))
