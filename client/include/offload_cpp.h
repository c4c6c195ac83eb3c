// A header-only C++20 wrapper of offload.h, which states the contracts. Failures throw.
#ifndef OFFLOAD_CPP_H_
#define OFFLOAD_CPP_H_

#include <memory>
#include <stdexcept>
#include <vector>

#include "offload.h"

namespace offload {

class Error : public std::runtime_error {
 public:
  explicit Error(offload_status status)
      : std::runtime_error(offload_last_error()), status_(status) {}
  offload_status status() const { return status_; }

 private:
  offload_status status_;
};

inline void Check(offload_status status) {
  if (status != OFFLOAD_OK) throw Error(status);
}

// Sets `struct_size` in what it is given, so designated initializers may leave it out.
class Job {
 public:
  Job(offload_options options, std::vector<offload_tensor> tensors) {
    options.struct_size = sizeof options;
    offload_job* job = nullptr;
    Check(offload_open(&options, Sized(tensors), std::ssize(tensors), &job));
    job_.reset(job);
  }

  void Expect(std::vector<offload_group> groups, offload_step_options options = {}) {
    Check(offload_expect(get(), WithGroups(options, groups)));
  }

  void Send(int64_t tensor, const void* grad, offload_dtype dtype, void* stream = nullptr) {
    Check(offload_send(get(), tensor, grad, dtype, stream));
  }
  void EndPass() { Check(offload_end_pass(get())); }

  offload_step_result Step(std::vector<offload_group> groups, offload_step_options options = {}) {
    offload_step_result result = {.struct_size = sizeof result};
    Check(offload_step(get(), WithGroups(options, groups), &result));
    return result;
  }

  void Wait(int64_t tensor, void* stream = nullptr) { Check(offload_wait(get(), tensor, stream)); }
  void Synchronize() { Check(offload_synchronize(get())); }

  offload_step_result LastStep() {
    offload_step_result result = {.struct_size = sizeof result};
    Check(offload_last_step(get(), &result));
    return result;
  }

  // `values` has room for the whole tensor.
  void Read(int64_t tensor, offload_state state, float* values) {
    Check(offload_read(get(), tensor, state, values));
  }

  void Save(const char* folder) { Check(offload_save(get(), folder, nullptr, nullptr)); }
  void Load(const char* folder, void* stream = nullptr) {
    Check(offload_load(get(), folder, stream));
  }

  // Frees the state of a named job too, which the destructor does not. No call may follow.
  void Close() { Check(offload_close(job_.release())); }

  // For the calls that have no method here.
  offload_job* get() const { return job_.get(); }

 private:
  struct Detach {
    void operator()(offload_job* job) const { offload_detach(job); }
  };

  template <typename T>
  static const T* Sized(std::vector<T>& items) {
    for (T& item : items) item.struct_size = sizeof item;
    return items.data();
  }

  static const offload_step_options* WithGroups(offload_step_options& options,
                                                std::vector<offload_group>& groups) {
    options.struct_size = sizeof options;
    options.groups = Sized(groups);
    options.group_count = std::ssize(groups);
    return &options;
  }

  std::unique_ptr<offload_job, Detach> job_;
};

}  // namespace offload

#endif  // OFFLOAD_CPP_H_
