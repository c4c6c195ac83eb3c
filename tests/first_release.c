/* A C program compiled against version 0.1 of offload.h. It declares what it uses itself, so it
 * goes on testing that release's binary interface whatever the header becomes. */
#include <stddef.h>
#include <stdint.h>

struct options {
  size_t struct_size;
  const char* address;
  int32_t device, device_index;
  void *stream, *data_parallel, *model_parallel;
  int64_t bucket_elements;
  double timeout_seconds;
  int32_t accumulate, watch_weights;
};
struct tensor {
  size_t struct_size;
  const char* name;
  const int64_t* shape;
  int32_t dimensions, dtype, grad_dtype, group;
  int64_t flags;
  void* weights;
};
struct group {
  size_t struct_size;
  double lr, beta1, beta2, eps, weight_decay;
  int32_t l2_decay, maximize;
};
struct step {
  size_t struct_size;
  const struct group* groups;
  int64_t group_count;
  double max_grad_norm, loss_scale;
  const void* extra;
  int64_t extra_bytes;
  void* stream;
  int64_t overflowed;
};
struct result {
  size_t struct_size;
  int64_t number, skipped;
  double grad_norm, send_seconds, update_seconds, wait_seconds;
};

int32_t offload_open(const struct options*, const struct tensor*, int64_t, void**);
int32_t offload_send(void*, int64_t, const void*, int32_t, void*);
int32_t offload_step(void*, const struct step*, struct result*);
int32_t offload_close(void*);

/* One step on two weights. Returns the norm, or -1. */
double TrainAsFirstRelease(const char* address, float weights[2]) {
  const int64_t shape = 2;
  const float gradient[2] = {6, -8};
  const struct options options = {.struct_size = sizeof options, .address = address};
  const struct tensor tensor = {sizeof tensor, "w", &shape, 1, 1, 0, 0, 0, weights};
  const struct group group = {sizeof group, 0.5, 0.9, 0.999, 0, 0, 0, 0};
  const struct step step = {sizeof step, &group, 1, 0, 2, NULL, 0, NULL, 0};
  struct result result = {.struct_size = sizeof result};
  void* job = NULL;
  if (offload_open(&options, &tensor, 1, &job) || offload_send(job, 0, gradient, 1, NULL) ||
      offload_step(job, &step, &result) || offload_close(job) || result.number != 1) {
    return -1;
  }
  return result.grad_norm;
}
