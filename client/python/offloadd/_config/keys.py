"""Every key of a config but those under `params`, and what becomes of it here."""

import math
from dataclasses import dataclass
from typing import Any

from .values import (
    Parser,
    anything,
    choice,
    dtype,
    flag,
    flag_or_auto,
    flag_or_text,
    interval,
    number,
    size,
    text,
    texts,
    whole,
)

ZERO = "zero_optimization."
STATE, WEIGHTS = ZERO + "offload_optimizer.", ZERO + "offload_param."
LEAVES = ZERO + "leaf_module."
BATCH, MICRO, PASSES = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)
# Smaller buckets cost more in round trips than they save, and larger ones gain no speed.
SMALLEST_BUCKET, LARGEST_BUCKET = 1 << 20, 1 << 23


@dataclass(frozen=True)
class Key:
    parse: Parser = anything  # A key that takes anything may be a whole section.
    default: Any = None
    idle: str = ""  # Why it has no effect.
    loud: bool = False  # Its author would miss it, so it is warned of unless it is switched off.
    refusal: str = ""  # Why only its default is accepted.


def _idle(why: str, prefix: str, names: str, parse: Parser = anything) -> dict[str, Key]:
    return {prefix + name: Key(parse, idle=why) for name in names.split()}


def _refused(why: str, prefix: str, names: str) -> dict[str, Key]:
    return {prefix + name: Key(refusal=why) for name in names.split()}


def _loud(why: str, names: str) -> dict[str, Key]:
    return {name: Key(idle=why, loud=True) for name in names.split()}


_DEVICE = Key(choice("none", "cpu", "nvme"), "none")
_HONOURED = {
    BATCH: Key(whole(1)),
    MICRO: Key(whole(1)),
    PASSES: Key(whole(1)),
    "managed_gradient_accumulation": Key(flag, True),
    "gradient_clipping": Key(number(-math.inf), 1.0),
    "gradient_allreduce_op": Key(choice("mean", "sum"), "mean"),
    "communication_data_type": Key(dtype),
    "dataloader_drop_last": Key(flag, False),
    "steps_per_print": Key(interval),
    "wall_clock_breakdown": Key(flag, False),
    "data_types.param_dtype": Key(dtype),
    "data_types.buffer_dtype": Key(dtype),
    "torch_autocast.enabled": Key(flag, False),
    "torch_autocast.dtype": Key(dtype, "bfloat16"),
    "optimizer.type": Key(text),
    "scheduler.type": Key(text),
    "fp16.enabled": Key(flag, False),
    "fp16.auto_cast": Key(flag, False),
    "fp16.loss_scale": Key(number(), 0),
    "fp16.initial_scale_power": Key(whole(0, 121), 16),
    "fp16.loss_scale_window": Key(whole(), 1000),
    "fp16.hysteresis": Key(whole(-(2**31)), 2),
    "fp16.consecutive_hysteresis": Key(flag, False),
    "fp16.min_loss_scale": Key(number(), 1),
    "bf16.enabled": Key(flag, False),
    ZERO + "stage": Key(whole(0, 4), 0),
    ZERO + "reduce_bucket_size": Key(size, LARGEST_BUCKET),
    **{LEAVES + name: Key(texts, ()) for name in ("classes", "names", "name_suffixes")},
    ZERO + "stage3_max_live_parameters": Key(size, 10**9),
    ZERO + "stage3_max_reuse_distance": Key(size, 0),
    STATE + "device": _DEVICE,
    STATE + "nvme_path": Key(text),
    STATE + "pin_memory": Key(flag, True),
    WEIGHTS + "device": _DEVICE,
    WEIGHTS + "nvme_path": Key(text),
    WEIGHTS + "pin_memory": Key(flag, True),
    WEIGHTS + "max_in_cpu": Key(size, 10**9),
    **{
        f"{monitor}.{name}": key
        for monitor in ("tensorboard", "csv_monitor")
        for name, key in {
            "enabled": Key(flag, False),
            "output_path": Key(text, ""),
            "job_name": Key(text, "DeepSpeedJobName"),
        }.items()
    },
    "offloadd.job": Key(text),
    "offloadd.resume": Key(flag_or_text, False),
    "offloadd.save_on_sigterm": Key(flag_or_text, False),
    "offloadd.address": Key(text),
    "offloadd.weights": Key(text),
    "offloadd.early_update": Key(flag_or_auto),
    "offloadd.accumulate_on_device": Key(flag, False),
    "offloadd.state_format": Key(choice("fp32", "bf16", "compact"), "fp32"),
    "offloadd.average_decay": Key(number(0, 1)),
    "bf16.bf16_optimizer_states": Key(flag, False),
}

_BLOCKS = "FSDP2 gathers one block at a time, and the next one ahead"
_STAGE3_SIZES = (
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold "
    "module_granularity_threshold"
)
_IDLE = {
    **_idle(
        "gradients are always bucketed, reduce-scattered and sent during backward",
        ZERO,
        "contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions "
        "overlap_comm round_robin_gradients retain_gpu_grad_partition_until_step",
        flag,
    ),
    **_idle("weights return in the gradients' buckets", ZERO, "allgather_bucket_size", size),
    **_idle("the update is one pass, in blocks of its own", ZERO, "sub_group_size", size),
    **_idle(_BLOCKS, ZERO + "stage3_", _STAGE3_SIZES, size),
    **_idle(_BLOCKS, ZERO + "stage3_", "use_all_reduce_for_fetch_params allgather_sequential"),
    **_idle("whole weights are always saved", ZERO, "stage3_gather_16bit_weights_on_model_save"),
    **_idle(
        "stage 3 shards over all ranks; docs/meshes.md has HSDP",
        ZERO,
        "zero_hpz_partition_size mics_shard_size",
    ),
    **_idle("checkpoints load at any size", ZERO, "elastic_checkpoint load_from_fp32_weights"),
    **_idle("the norm is always taken", ZERO, "compute_grad_norm"),
    **_idle("unused parameters are always allowed", ZERO, "ignore_unused_parameters"),
    **_loud(
        "offloadd has an early update of its own, which offloadd.early_update sets",
        ZERO + "reflow",
    ),
    **_idle(
        "it tunes DeepSpeed's own code",
        ZERO,
        "memory_efficient_linear override_module_apply legacy_stage1 pipeline_loading_checkpoint "
        "log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory "
        "mics_hierarchical_params_gather parameter_alignment cpu_offload_use_pin_memory",
    ),
    **_idle(
        "the daemon sizes its own buffers, queues and threads",
        STATE,
        "buffer_count pipeline pipeline_read pipeline_write fast_init super_offload "
        "cpuadam_cores_perc",
    ),
    **_idle("the master stays in fp32", "", "bf16.bf16_master_weights_and_grads", flag),
    **_idle("all of the state is offloaded", STATE, "ratio"),
    **_idle("the files are mapped, and need no buffers", WEIGHTS, "buffer_count buffer_size"),
    **_idle("the daemon sizes its own buffers, queues and threads", "", "aio"),
    **_idle("passes are always summed in fp32", "", "data_types.grad_accum_dtype"),
    **_idle("passes are always summed in fp32", "", "bf16.immediate_grad_update"),
    **_idle(
        "buffers keep their dtype, and weights are cast", "", "data_types.keep_in_fp32_modules"
    ),
    **_idle(
        "a gradient that is not finite always skips the step",
        "bf16.",
        "check_grad_overflow check_overflow",
    ),
    **_idle(
        "the mean over ranks is the same however it is divided up",
        "",
        "prescale_gradients gradient_predivide_factor",
    ),
    **_idle(
        "a caller's optimizer is always turned into offloadd's, or refused",
        "",
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer optimizer.legacy_fusion",
    ),
    **_idle(
        "checkpointed inputs always stay whole, and on their device",
        "",
        "activation_checkpointing",
    ),
    **_idle(
        "it tunes DeepSpeed's own code",
        "",
        "dump_state memory_breakdown sparse_gradients disable_allgather allgather_size pipeline "
        "disable_python_gc vocabulary_size log_level timers graph_harvesting nebula "
        "seq_parallel_communication_data_type use_data_before_expert_parallelism "
        "torch_autocast.lower_precision_safe_modules checkpoint.tag_validation "
        "checkpoint.parallel_write checkpoint.writer checkpoint.checkpoint_serialization",
    ),
    **_loud("only tensorboard and csv_monitor are written", "wandb comet"),
    **_loud(
        "offloadd has no such tool",
        "flops_profiler comms_logger autotuning compile hybrid_engine",
    ),
    **_loud("all ranks must share the checkpoint's folder", "checkpoint.use_node_local_storage"),
    **_loud("only DeepSpeed's ordinary checkpoints are read", "checkpoint.load_universal"),
}

_REFUSED = {
    **_refused("ZenFlow's selective updates are not supported", ZERO, "zenflow"),
    **_refused(
        "quantized communication is not supported: remove it to train exactly",
        ZERO,
        "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients "
        "zeropp_loco_param",
    ),
    **_refused(
        "the master never has only 16 bits: remove it, and save memory with offloadd.state_format",
        "",
        "fp16.fp16_master_weights_and_grads",
    ),
    **_refused("Apex's AMP is not supported: use fp16, bf16 or torch_autocast", "", "amp"),
    **_refused(
        "it changes what is trained, and is not supported",
        "",
        "progressive_layer_drop curriculum_learning data_efficiency compression_training "
        "quantize_training weight_quantization eigenvalue sparse_attention elasticity "
        "expert_parallel",
    ),
    **dict.fromkeys(
        ("tensor_parallel.autotp_size", "sequence_parallel_size"),
        Key(
            lambda ranks: max(whole()(ranks), 1),
            1,
            refusal="offloadd does not split a model: do so yourself, and give initialize() mpu=",
        ),
    ),
}

KEYS = {**_HONOURED, **_IDLE, **_REFUSED}

# It puts these at the top of a reference model's config.
WRITTEN_BY_TRL = {
    ZERO + name
    for name in (
        "reduce_bucket_size",
        "stage3_param_persistence_threshold",
        "stage3_prefetch_bucket_size",
    )
}

# Old spellings, and today's.
RENAMED = {
    "bfloat16": "bf16",
    ZERO + "cpu_offload": STATE + "device",
    ZERO + "cpu_offload_param": WEIGHTS + "device",
    ZERO + "cpu_offload_params": WEIGHTS + "device",
    ZERO + "stage3_gather_fp16_weights_on_model_save": (
        ZERO + "stage3_gather_16bit_weights_on_model_save"
    ),
    "optimizer.params.max_grad_norm": "gradient_clipping",
    "fp32_allreduce": "communication_data_type",
    **{path.replace("stage3_", ""): path for path in KEYS if ".stage3_" in path},
}
