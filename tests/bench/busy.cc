// A worker of busy.py: the share of a step in which a GPU computes. Compute is SIMULATED. Backward
// takes twice as long as forward, and each tensor takes its share by size, but for the first, an
// embedding, which takes none. The library looks for edits to the weights, as it does under
// PyTorch.
//
// The GPU is SIMULATED too. The values are those of a recorded fine-tune, repeated to the size of
// the model. Between steps, while the gradients are put in place, the clock and the daemon are
// stopped.
//
// It takes recording=FILE, early=0|1, format=0|1|2 and threads=N. Each line of its input is
// "FORWARD_SECONDS PASSES SENT_PASSES CLIPS STEPS", and gets a line of JSON.
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "base/handles.h"
#include "offload_cpp.h"
#include "tests/bench/common.h"
#include "tests/bench/recorded_finetune.h"
#include "tests/sim/paced_device.h"
#include "tests/test_daemon.h"

namespace offloadd {
namespace {

class Gpu {
 public:
  void* stream() { return &stream_; }
  // The simulation moves no bytes, so the gradients go straight to the slots and the spare slots.
  static void SetGradients(std::span<const BFloat16> values) {
    for (const std::span<char> slots : sim::PinnedMemory()) {
      for (size_t at = 0; at < slots.size(); at += values.size_bytes()) {
        memcpy(slots.data() + at, values.data(), std::min(values.size_bytes(), slots.size() - at));
      }
    }
  }
  void Compute(double seconds) { stream_.Queue(seconds); }
  void Mark(Clock::time_point& when) { when = stream_.Queue(0); }
  void Synchronize() { std::this_thread::sleep_until(stream_.over()); }

 private:
  sim::Pace stream_;
};

// In a process of its own, so that it can be stopped. Make it before any thread.
class ChildDaemon {
 public:
  explicit ChildDaemon(int threads) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) != 0 || (pid_ = fork()) < 0) {
      throw std::runtime_error("cannot start a daemon");
    }
    link_ = UniqueFd(ends[pid_ == 0 ? 0 : 1]);
    close(ends[pid_ == 0 ? 1 : 0]);
    if (pid_ == 0) Serve(threads);
    if (read(link_.get(), address_, sizeof address_ - 1) <= 0)
      throw std::runtime_error("the daemon has ended");
  }
  ~ChildDaemon() {
    link_ = {};
    waitpid(pid_, nullptr, 0);
  }

  const char* address() const { return address_; }

  void Stop() const { kill(pid_, SIGSTOP); }
  void Continue() const { kill(pid_, SIGCONT); }

 private:
  [[noreturn]] void Serve(int threads) {
    {
      const TestDaemon daemon({.threads = threads});
      if (write(link_.get(), daemon.address(), strlen(daemon.address())) > 0) {
        while (read(link_.get(), address_, 1) > 0) {
        }
      }
    }
    _exit(0);
  }

  pid_t pid_ = -1;
  UniqueFd link_;
  char address_[200] = {};
};

struct Row {
  double forward_seconds;
  int passes, sent_passes;  // The earlier ones are summed on the device.
  bool clips;
};

class Trainer {
 public:
  Trainer(const ChildDaemon& daemon, const Bench& bench)
      : daemon_(daemon),
        recording_(bench.Text("recording")),
        sizes_(bench.sizes()),
        parameters_(bench.parameters()),
        largest_(std::ranges::max(sizes_)),
        weights_(Repeated<BFloat16>(recording_.states[0])),
        job_(Open(bench)) {
    for (const offload_state state : {OFFLOAD_EXP_AVG_SQ, OFFLOAD_EXP_AVG, OFFLOAD_MASTER}) {
      const std::vector<float> values = Repeated<float>(recording_.states[state - OFFLOAD_MASTER]);
      for (int64_t t = 0; t < std::ssize(sizes_); ++t) {
        offload::Check(offload_write(job_.get(), t, state, values.data() + StartOf(t)));
        offload::Check(offload_set_steps(job_.get(), t, recording_.first_step));
      }
    }
  }

  // Returns the seconds from the start of a step's first backward pass to that of the next step.
  double Step(const Row& row) {
    const std::span<const BFloat16> gradient = recording_.GradientOf(step_);
    const std::vector<offload_group> groups = {
        {.lr = recording_.lr, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8}};
    const offload_step_options options = OptionsFor(row, gradient);
    Gpu::SetGradients(gradient);
    daemon_.Continue();
    const Clock::time_point start = Clock::now();
    job_.Expect(groups, options);
    for (int left = row.passes; left-- > 0;) {
      Backward(2 * row.forward_seconds, left < row.sent_passes);
      if (left == 0) job_.Step(groups, options);
      Forward(row.forward_seconds);
    }
    Clock::time_point end;
    gpu_.Mark(end);
    gpu_.Synchronize();
    job_.Synchronize();
    last_step_ = job_.LastStep();
    daemon_.Stop();
    ++step_;
    return Seconds(end - start).count();
  }

  ~Trainer() { daemon_.Continue(); }

  const offload_step_result& last_step() const { return last_step_; }

 private:
  // Long enough for any tensor, from wherever in the recording it starts.
  template <typename T>
  std::vector<T> Repeated(const std::vector<float>& values) const {
    std::vector<T> repeated(largest_ + recording_.count);
    for (size_t i = 0; i < repeated.size(); ++i) repeated[i] = Narrow<T>(values[i % values.size()]);
    return repeated;
  }

  // In the recording. The simulated slots have it repeated from the first tensor to the last.
  int64_t StartOf(int64_t tensor) const {
    return std::reduce(sizes_.begin(), sizes_.begin() + tensor) % recording_.count;
  }

  // The sample's norm is not the model's. The loss scale makes it follow that of the recorded run,
  // and the limit is that run's, in proportion. Without clipping, the loss scale does its work.
  offload_step_options OptionsFor(const Row& row, std::span<const BFloat16> gradient) {
    double squares = 0;
    for (const BFloat16 value : gradient) squares += std::pow(Widen(value), 2);
    const double norm = std::sqrt(squares * parameters_ / recording_.count);
    if (limit_ == 0) limit_ = norm / recording_.norms[0];
    const double recorded = recording_.norms[step_ % recording_.norms.size()];
    const double mean = row.sent_passes * norm / limit_;
    if (!row.clips) return {.loss_scale = mean, .stream = gpu_.stream()};
    return {.max_grad_norm = limit_, .loss_scale = mean / recorded, .stream = gpu_.stream()};
  }

  void Compute(int64_t tensor, double pass_seconds) {
    if (tensor > 0) gpu_.Compute(pass_seconds * sizes_[tensor] / (parameters_ - sizes_[0]));
  }

  void Backward(double seconds, bool sends) {
    for (int64_t t = std::ssize(sizes_) - 1; t >= 0; --t) {
      Compute(t, seconds);
      if (sends) job_.Send(t, weights_.data(), OFFLOAD_BFLOAT16, gpu_.stream());
    }
    if (sends) job_.EndPass();
  }

  void Forward(double seconds) {
    for (int64_t t = 0; t < std::ssize(sizes_); ++t) {
      job_.Wait(t, gpu_.stream());
      Compute(t, seconds);
    }
  }

  offload::Job Open(const Bench& bench) {
    std::vector<std::string> names(sizes_.size());
    std::vector<offload_tensor> tensors(sizes_.size());
    for (int64_t t = 0; t < std::ssize(sizes_); ++t) {
      names[t] = absl::StrCat("tensor", t);
      tensors[t] = {.name = names[t].c_str(),
                    .shape = &sizes_[t],
                    .dimensions = 1,
                    .dtype = OFFLOAD_BFLOAT16,
                    .weights = weights_.data() + StartOf(t)};
    }
    return {{.address = daemon_.address(),
             .device = OFFLOAD_CUDA,
             .watch_weights = 1,
             .early_update = bench.Number("early", 1) != 0 ? OFFLOAD_EARLY_AUTO : OFFLOAD_EARLY_OFF,
             .state_format = bench.Number("format", OFFLOAD_STATE_FP32)},
            tensors};
  }

  const ChildDaemon& daemon_;
  const RecordedFinetune recording_;
  const std::vector<int64_t> sizes_;
  const int64_t parameters_, largest_;
  Gpu gpu_;
  std::vector<BFloat16> weights_;
  offload::Job job_;
  offload_step_result last_step_ = {};
  int64_t step_ = 0;
  double limit_ = 0;
};

Status MeasureBusy(Bench& bench) {
  const ChildDaemon daemon(bench.Number("threads", 0));
  Trainer trainer(daemon, bench);
  std::cout << "{}" << std::endl;
  Row row = {};
  for (int steps = 0;
       std::cin >> row.forward_seconds >> row.passes >> row.sent_passes >> row.clips >> steps;) {
    double seconds = 0, early = 0, update = 0;
    for (int step = 0; step < steps; ++step) {
      seconds += trainer.Step(row);
      early += trainer.last_step().early;
      update += trainer.last_step().update_seconds;
    }
    absl::PrintF("{\"seconds\": %g, \"early\": %g, \"update\": %g}\n", seconds / steps,
                 early / steps, update / steps);
    std::cout.flush();
  }
  return {};
}

}  // namespace
}  // namespace offloadd

int main(int argc, char** argv) { return offloadd::RunBench(argc, argv, offloadd::MeasureBusy); }
