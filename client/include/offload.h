/* liboffload: a trainer's side of offloadd.
 *
 * One step:  offload_send each gradient, offload_step, offload_wait before each weight's next use.
 *
 * Structs.  Zero a struct, set `struct_size` to its sizeof, then set what you need: zero is always
 *   the default. The library copies what it keeps, but for weights and communicators.
 * Threads.  Any thread may call; calls on one job run one at a time. In a forked child every call
 *   on the parent's job fails, and offload_close does nothing.
 * Streams.  A `stream` is a cudaStream_t (NULL is the default stream), and is ignored on the host.
 * Ranks.    With a data-parallel group, the calls marked "collective" must be made by all its ranks
 *   in the same order. offload_open, offload_step, offload_save and offload_load also span the
 *   model-parallel group.
 */
#ifndef OFFLOAD_H_
#define OFFLOAD_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*): this header is C. */

typedef int32_t offload_status;
enum {
  OFFLOAD_OK = 0,
  /* The call changed nothing, and the job can go on. */
  OFFLOAD_INVALID = 1,  /* A bad argument, or ranks that disagree. */
  OFFLOAD_CAPACITY = 2, /* Not enough memory, or not enough NVMe. */
  OFFLOAD_STORAGE = 7,  /* A file could not be read or written, or is damaged. */
  /* Every later call on the job fails in the same way: close it. */
  OFFLOAD_UNAVAILABLE = 3, /* No daemon would take the job. */
  OFFLOAD_DATA_LOSS = 4,   /* The optimizer state has gone, or is not one whole step. */
  /* A collective failed or a wait timed out. The library has called ncclCommAbort on the
   * communicators that it borrowed: do not use or destroy them. */
  OFFLOAD_PEER_LOST = 5,
  /* The flag in offload_options.cancel was set. The communicators are aborted, as above. */
  OFFLOAD_CANCELLED = 8,
  OFFLOAD_FAILED = 6 /* Anything else, such as a CUDA error. */
};

typedef int32_t offload_dtype;
enum { OFFLOAD_FLOAT32 = 1, OFFLOAD_BFLOAT16 = 2, OFFLOAD_FLOAT16 = 3 };

enum { OFFLOAD_ADAM = 0, OFFLOAD_SGD = 1, OFFLOAD_ADAGRAD = 2, OFFLOAD_LION = 3 };

/* OFFLOAD_EXP_AVG is also SGD's momentum and Adagrad's sum. Only Adam has OFFLOAD_EXP_AVG_SQ, and
 * only a job with `average` has OFFLOAD_AVERAGE. */
typedef int32_t offload_state;
enum { OFFLOAD_MASTER = 1, OFFLOAD_EXP_AVG = 2, OFFLOAD_EXP_AVG_SQ = 3, OFFLOAD_AVERAGE = 7 };

/* How the daemon encodes the state. For Adam, that takes 12, 8 or 6 bytes for each parameter. */
enum { OFFLOAD_STATE_FP32 = 0, OFFLOAD_STATE_BF16 = 1, OFFLOAD_STATE_COMPACT = 2 };

/* Whether the daemon works out new weights during the backward pass. It changes no bit of any
 * result. AUTO: where it helps, and while its memory is free. ON: the memory is required. */
enum { OFFLOAD_EARLY_AUTO = 0, OFFLOAD_EARLY_ON = 1, OFFLOAD_EARLY_OFF = 2 };

enum { OFFLOAD_HOST = 0, OFFLOAD_CUDA = 1 };

/* Where the daemon keeps the state. AUTO: in RAM what fits, and the rest on NVMe. */
enum { OFFLOAD_RAM = 0, OFFLOAD_NVME = 1, OFFLOAD_AUTO = 2 };

/* Where a job's state came from. */
typedef int32_t offload_source;
enum { OFFLOAD_FRESH = 0, OFFLOAD_LIVE = 1, OFFLOAD_CHECKPOINT = 2 };

/* In place of a tensor's index, where a call allows it. */
enum { OFFLOAD_ALL = -1 };

typedef struct offload_job offload_job;
typedef struct offload_saving offload_saving;

/* A group of ranks: either `nccl_comm`, or all the fields after it. */
typedef struct offload_collective {
  size_t struct_size;
  void* nccl_comm; /* A borrowed ncclComm_t. It is used only inside calls on the job. */
  int32_t rank;
  int32_t size;
  void* context;
  /* Both work in place on `size` equal parts of device memory, are ordered on `stream`, and return
   * 0 on success. They run inside calls on the job, and must not call the library. */
  /* Leaves the sum over ranks of part `rank` in that part. Unused in a model-parallel group. */
  int32_t (*reduce_scatter)(void* context, void* buffer, int64_t part_elements, offload_dtype dtype,
                            void* stream);
  /* Fills each part from the rank that owns it. */
  int32_t (*all_gather)(void* context, void* buffer, int64_t part_bytes, void* stream);
} offload_collective;

typedef struct offload_options {
  size_t struct_size;
  /* "unix:PATH" or "HOST:PORT". NULL: OFFLOADD_ADDRESS, else the system's daemon, else one that the
   * library starts. */
  const char* address;
  int32_t device; /* Where weights and gradients are: OFFLOAD_HOST or OFFLOAD_CUDA. */
  int32_t device_index;
  void* stream;                             /* The weights are ready after its queued work. */
  const offload_collective* data_parallel;  /* Ranks with equal weights, or NULL. */
  const offload_collective* model_parallel; /* Ranks with different weights, or NULL. */
  int64_t bucket_elements;                  /* Default 2^23. The device holds four buckets. */
  double timeout_seconds;                   /* For other ranks and the daemon. Default 1800. */
  /* Admit the memory for summing several gradients per step now, instead of at first need. */
  int32_t accumulate;
  /* Notice changes that the caller makes to the weights, at the cost of reading them each step.
   * Without it, call offload_refresh after a change, or the next step overwrites it. */
  int32_t watch_weights;
  /* A job with a name outlives its trainer. A name in use is refused, unless it is resumed. */
  const char* name;
  int32_t storage; /* OFFLOAD_RAM, OFFLOAD_NVME or OFFLOAD_AUTO. */
  /* If the daemon has the job, fence out its trainer, take its last whole step, and set the
   * weights. The job keeps its storage and buckets, and the tensors may come in any order. */
  int32_t resume;
  /* A checkpoint, or a folder of them. It implies `resume`, and the newest of all is taken. */
  const char* resume_folder;
  const char* nvme_dir; /* For a daemon that the library starts. Default: OFFLOADD_NVME_DIR. */
  int32_t optimizer;    /* OFFLOAD_ADAM, OFFLOAD_SGD, OFFLOAD_ADAGRAD or OFFLOAD_LION. */
  int32_t pageable;     /* Pin no host memory. Copies are then slower, and overlap no compute. */
  /* As under FSDP: each data-parallel rank holds only a part of each tensor, and sends gradients
   * that are averaged already. All ranks send the same tensors. Weights, gradients and the values
   * of offload_read and offload_write are then those of the part. */
  int64_t presharded;
  /* A flag that a signal handler or any thread may set, or NULL. It must outlive the job. Within a
   * second of its becoming nonzero, a call that waits returns OFFLOAD_CANCELLED, as every later one
   * does. A named job stays in the daemon at a whole step. A callback that blocks is not ended. */
  const volatile int* cancel;
  int32_t early_update; /* One of OFFLOAD_EARLY_... */
  /* One of OFFLOAD_STATE_... The compact master has the upper 24 bits of a float. fp32 weights that
   * have more are rounded so by their first update, a load or a resume. */
  int32_t state_format;
  /* Keep a moving average of the master. Each step that is not skipped sets it, for every tensor,
   * to average_decay * average + (1 - average_decay) * master. The decay lies in [0, 1). */
  int64_t average;
  double average_decay;
} offload_options;

/* A model-parallel group counts a tensor in the norm once for each name and shape, unless: */
enum {
  OFFLOAD_SHARDED = 1,  /* Tensors of this name on other ranks hold other values. */
  OFFLOAD_DUPLICATE = 2 /* Another rank counts this tensor, under whatever name. */
};

typedef struct offload_tensor {
  size_t struct_size;
  const char* name; /* UTF-8, and unique in the job. */
  const int64_t* shape;
  int32_t dimensions;
  offload_dtype dtype;
  /* OFFLOAD_FLOAT32 to send, reduce and ship fp32 gradients for 16-bit weights. Default: `dtype`.
   */
  offload_dtype grad_dtype;
  int32_t group; /* Index into offload_step_options.groups. */
  int64_t flags;
  void* weights; /* Contiguous. The library writes here until the job is closed. */
  /* A second name, such as a position. Saved state is matched by it when, on either side, every
   * name is only the alias. May be NULL. */
  const char* alias;
  /* With `presharded`: this rank's elements of the flattened tensor, which may be none. `shape` is
   * the whole tensor's, and the ranks' parts make it up exactly. */
  int64_t part_begin, part_count;
  /* For a part that is not one stretch of the tensor, such as some of its columns: up to 1024
   * triples of a dimension, a begin and an end, which ascend. They select the elements whose index
   * in each of those dimensions lies in one of its ranges, and `part_begin` counts only those. */
  const int64_t* part_ranges;
  int64_t part_range_count;
} offload_tensor;

/* The settings of torch.optim's optimizers. The first five have no default. SGD's momentum is
 * `beta1`. Lion moves by lr * sign(beta1 * m + (1 - beta1) * g), and m decays by `beta2`. */
typedef struct offload_group {
  size_t struct_size;
  double lr, beta1, beta2, eps, weight_decay;
  int32_t l2_decay; /* Add the decay to the gradient, as torch's Adam, SGD and Adagrad do. */
  int32_t maximize;
  int32_t no_bias_correction;   /* Adam. */
  int32_t nesterov;             /* SGD. */
  double dampening;             /* SGD. */
  double lr_decay, initial_sum; /* Adagrad. */
} offload_group;

typedef struct offload_step_options {
  size_t struct_size;
  const offload_group* groups;
  int64_t group_count;
  double max_grad_norm; /* Clips the global norm. Default: no clipping. */
  double loss_scale;    /* Divides the gradients. Default 1. */
  const void* extra;    /* This rank's bytes, kept with the step. At most 16 MiB. */
  int64_t extra_bytes;
  void* stream;       /* The weights are overwritten only after its queued work. */
  int64_t overflowed; /* Skip the step on all ranks, as if a gradient were not finite. */
  /* Text that is equal on all ranks, kept with the step: a framework's own state. UTF-8, or NULL.
   */
  const char* notes;
  int64_t optimizer; /* Set by offload_restored, and otherwise unused. */
} offload_step_options;

typedef struct offload_step_result {
  size_t struct_size;
  int64_t number;   /* Steps applied so far. */
  int64_t skipped;  /* 1 if a gradient was not finite, so that nothing changed. */
  double grad_norm; /* Of the unscaled mean over ranks, before clipping. */
  /* Seconds: the caller's in sending and in offload_step, the daemon's in the update (zero until
   * the last weight is back), and the caller's in waiting for weights so far. */
  double send_seconds, update_seconds, wait_seconds;
  double early; /* The share of this rank's updated weights that came from the early update. */
} offload_step_result;

/* Makes a job with master weights taken from `tensors`, which data-parallel ranks must give equal
 * values. List them in the order in which the forward pass needs them; later calls name a tensor by
 * its index. Collective. On failure *job is NULL. */
offload_status offload_open(const offload_options* options, const offload_tensor* tensors,
                            int64_t count, offload_job** job);

/* Appends tensors, with zero moments and step counts. Not inside a backward pass. Collective. */
offload_status offload_add(offload_job* job, const offload_tensor* tensors, int64_t count,
                           void* stream);

/* Says, before a backward pass, with which groups, loss scale and clipping the step will probably
 * be taken. Without it the early update assumes those of the last step, so call it if the learning
 * rate changes. It is collective in the sense of offload_wait, since it synchronizes. */
offload_status offload_expect(offload_job* job, const offload_step_options* options);

/* Adds a contiguous gradient to the next step. Work queued on `stream` afterwards may reuse `grad`.
 * `dtype` is the tensor's dtype or grad_dtype. It is fastest in reverse order of the tensors. Ranks
 * may send different tensors in different orders. */
offload_status offload_send(offload_job* job, int64_t tensor, const void* grad, offload_dtype dtype,
                            void* stream);

/* Ends a backward pass, as offload_step also does. With several ranks, call it between the passes
 * of a step, and before any collective of your own that follows one. Ranks may make different
 * numbers of passes: one that reaches offload_step first adds zeros to the others'. */
offload_status offload_end_pass(offload_job* job);

/* Forgets what was sent since the last step for one tensor or OFFLOAD_ALL. Collective. */
offload_status offload_discard(offload_job* job, int64_t tensor);

/* Applies the sum of what was sent since the last step, averaged over ranks. A tensor with no
 * gradient on any rank is left alone. Returns once the update has started: until offload_wait or
 * offload_synchronize, the weights must not be read or written. `result` may be NULL. Collective.
 */
offload_status offload_step(offload_job* job, const offload_step_options* options,
                            offload_step_result* result);

/* Makes the tensor's weights current for work queued on `stream` afterwards. It returns once every
 * rank has waited for this tensor or a later one, or has synchronized or sent. */
offload_status offload_wait(offload_job* job, int64_t tensor, void* stream);

/* Blocks until all weights are current. Unlike offload_wait, it also finds out whether a rank was
 * lost while they came, so call it before you save them. Collective in the sense of offload_wait.
 */
offload_status offload_synchronize(offload_job* job);

/* The result of the last step, with the times as they are now. */
offload_status offload_last_step(offload_job* job, offload_step_result* result);

/* Takes changes that the caller made to the weights into the master. An element that still equals
 * the rounded master keeps the master's precision. Collective. */
offload_status offload_refresh(offload_job* job, void* stream);

/* Tells the library that a tensor's weights now live at another address. Synchronizes first. */
offload_status offload_rebind(offload_job* job, int64_t tensor, void* weights);

/* Frees the library's buffers on the device, between backward passes. Until offload_reacquire, it
 * refuses to add, send, step, refresh, read, write and load.
 *
 * With `weights_too`, the caller may then free the weights as well. The call first takes any edits
 * into the master, is collective, and is refused while gradients wait for a step. */
offload_status offload_release(offload_job* job, int32_t weights_too, void* stream);

/* Undoes offload_release. After one with `weights_too`, it is collective, and returns when all
 * weights have their earlier bits again. Call offload_rebind first for any that have moved. */
offload_status offload_reacquire(offload_job* job, void* stream);

/* With `average` set, puts the moving average in the place of the weights, having first taken any
 * edits into the master. Without, it puts the master's weights back, whatever was done meanwhile.
 * In between, the job refuses to add, send, step, write, load and release, and offload_refresh does
 * nothing. It is refused while gradients wait for a step. Collective, over both groups. */
offload_status offload_show_average(offload_job* job, int32_t average, void* stream);

/* Copy one state of a whole tensor to or from fp32 host memory. Collective. Writing the master does
 * not set the weights; where the two differ at the next step, the weights win. It does set the
 * average. In the compact format, write OFFLOAD_EXP_AVG_SQ before OFFLOAD_EXP_AVG. */
offload_status offload_read(offload_job* job, int64_t tensor, offload_state state, float* values);
offload_status offload_write(offload_job* job, int64_t tensor, offload_state state,
                             const float* values);

/* The steps applied to a tensor, or for OFFLOAD_ALL to the job. Collective. */
offload_status offload_get_steps(offload_job* job, int64_t tensor, int64_t* steps);
offload_status offload_set_steps(offload_job* job, int64_t tensor, int64_t steps);

/* Writes a checkpoint of the last step into `folder`, which all ranks share. It replaces one that
 * is there only once it is whole and durable. It keeps `settings`, or if NULL the last step's, and
 * does not see changes to the weights since the last step or offload_refresh. It first waits for an
 * earlier save. With `saving` NULL it returns when it is done. Otherwise it goes on in the
 * background, the next update trails it, and *saving must go to offload_save_wait. Collective. */
offload_status offload_save(offload_job* job, const char* folder,
                            const offload_step_options* settings, offload_saving** saving);

/* Returns how that save ended, and frees `saving`. It is not collective, may run beside other
 * calls, and may follow offload_close. */
offload_status offload_save_wait(offload_saving* saving);

/* Replaces the state by a checkpoint's, sets the weights, and forgets what was sent. All is checked
 * before anything changes. Only a file that then fails on its second reading gives
 * OFFLOAD_DATA_LOSS. Collective. */
offload_status offload_load(offload_job* job, const char* folder, void* stream);

/* Where the state came from, and the settings that came with it or with a later step. Their
 * pointers last until the next call on the job. Either result may be NULL. */
offload_status offload_restored(offload_job* job, offload_source* source,
                                offload_step_options* settings);

/* Synchronizes and waits for a save, then frees the job and its state, whatever it returns. The
 * state of a named job that has failed is kept. NULL is allowed. No other call on the job may be
 * running. */
offload_status offload_close(offload_job* job);

/* The same, but a named job's state stays in the daemon. */
offload_status offload_detach(offload_job* job);

/* Why this thread's last failed call failed. Valid until its next failed call. */
const char* offload_last_error(void);

const char* offload_version(void);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif /* OFFLOAD_H_ */
