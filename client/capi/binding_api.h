/* Entry points for the Python package, which ships with its own copy of the library. They are not
 * part of the C API, and may change in any release. The conventions are those of offload.h. */
#ifndef CLIENT_CAPI_BINDING_API_H_
#define CLIENT_CAPI_BINDING_API_H_

#include "offload.h"

extern "C" {

/* From the two "try" calls: this would hold the thread for long, or run a callback. The call that
 * it stands for goes on from where it has stopped. */
enum { OFFLOAD_PRIVATE_WOULD_BLOCK = -1 };

offload_status offload_private_try_send(offload_job* job, int64_t tensor, const void* grad,
                                        offload_dtype dtype, void* stream);
offload_status offload_private_try_await(offload_job* job, int64_t tensor);

/* As offload_wait, but it returns only when the weights are current on every stream. */
offload_status offload_private_await(offload_job* job, int64_t tensor);

/* Names a flag, which outlives the job. The caller sets it when it has stopped waiting for a call
 * that another thread is making. If the other ranks have gone on to something else, that call is
 * then refused on this rank alone. */
offload_status offload_private_watch_abandoned(offload_job* job, const volatile int* flag);

/* The next look for edited weights may leave this tensor unread. */
offload_status offload_private_skip_scan(offload_job* job, int64_t tensor);

/* Without offload_expect, no step is guessed at. For a binding that may send all gradients at once.
 */
offload_status offload_private_expect_only_when_told(offload_job* job);

/* These two bracket the writes and counts that replace all state. Between them the job takes no
 * step. After them it is a whole step with these settings, which outlives its trainer. Collective.
 */
offload_status offload_private_begin_writes(offload_job* job);
offload_status offload_private_end_writes(offload_job* job, const offload_step_options* settings);

/* Refuses groups whose betas a format cannot hold, as a step would. It needs no job. */
offload_status offload_private_check_betas(int32_t optimizer, int32_t state_format,
                                           const offload_step_options* settings);

/* Whether the job was resumed from a trainer that had detached, and had not been killed. */
offload_status offload_private_left_cleanly(offload_job* job, int32_t* cleanly);

/* The rest let all ranks hear of an error that the binding has found on one. `status` is OFFLOAD_OK
 * or the kind of that error. */

/* Takes the place of offload_open. */
offload_status offload_private_refuse_open(const offload_options* options, offload_status status,
                                           const char* why);

/* Takes the place of offload_step. `data_ranks_know`: the error came from a collective call, so
 * only the model-parallel group has yet to hear of it. */
offload_status offload_private_refuse_step(offload_job* job, offload_status status, const char* why,
                                           int32_t data_ranks_know);

/* Comes before the calls that make up a read, an add, a save or a load, and fails on all ranks if
 * one has found an error. `intent` is a RankExchange::Intent. Collective. */
offload_status offload_private_agree(offload_job* job, int32_t intent, int32_t spans_model,
                                     offload_status status, const char* why);
}

#endif /* CLIENT_CAPI_BINDING_API_H_ */
