#include "client/ctl/trial.h"

#include <cmath>
#include <random>
#include <thread>

#include "base/clock.h"
#include "base/handles.h"
#include "kernels/dtype.h"
#include "offload_cpp.h"

namespace offloadd {
namespace {

constexpr int kTrialSteps = 5;
constexpr offload_group kTrialGroup = {
    .lr = 0.01, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-6, .weight_decay = 0.1};

// Values repeat with this period, so that the reference is small and still covers every element.
constexpr int64_t kPeriod = 4099;

std::vector<BFloat16> Repeating(int seed, int64_t count) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<BFloat16> values(count);
  for (int64_t i = 0; i < count; ++i)
    values[i] = i < kPeriod ? Narrow<BFloat16>(normal(random)) : values[i - kPeriod];
  return values;
}

struct ReferenceAdamW {
  explicit ReferenceAdamW(const std::vector<BFloat16>& weights) {
    for (int64_t i = 0; i < kPeriod; ++i) states[0][i] = Widen(weights[i]);
  }

  // Clips to a norm of 1, and returns the norm before that.
  double Step(int step, const std::vector<BFloat16>& gradient) {
    const offload_group& s = kTrialGroup;
    double norm = 0;
    for (const BFloat16 g : gradient) norm += static_cast<double>(Widen(g)) * Widen(g);
    norm = std::sqrt(norm);
    for (int64_t i = 0; i < kPeriod; ++i) {
      const double g = Widen(gradient[i]) / (norm + 1e-6);
      const double m = states[1][i] = s.beta1 * states[1][i] + (1 - s.beta1) * g;
      const double v = states[2][i] = s.beta2 * states[2][i] + (1 - s.beta2) * g * g;
      const double size = std::sqrt(v / (1 - std::pow(s.beta2, step))) + s.eps;
      states[0][i] = states[0][i] * (1 - s.lr * s.weight_decay) -
                     s.lr * m / (1 - std::pow(s.beta1, step)) / size;
    }
    return norm;
  }

  // Of the worst element, over the largest. One that is not finite gives 1.
  double ErrorOf(int state, const std::vector<float>& values) const {
    double worst = 0, largest = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      if (!std::isfinite(values[i])) return 1;
      worst = std::max(worst, std::abs(values[i] - states[state][i % kPeriod]));
      largest = std::max(largest, std::abs(states[state][i % kPeriod]));
    }
    return worst / largest;
  }

  std::vector<std::array<double, kPeriod>> states{3};
};

#ifdef __x86_64__
__attribute__((target_clones("default", "avx2", "avx512f")))
#endif
void FlipBits(char* data, int64_t bytes) {
  using Line = uint32_t __attribute__((vector_size(64)));
  // Four streams, as in an update. One would leave the prefetchers idle.
  const int64_t lines = bytes / 64 / 4 - 21;
  Line* const first = reinterpret_cast<Line*>(data);
  for (int64_t i = 0; i < lines; ++i) {
    for (int stream = 0; stream < 4; ++stream) {
      __builtin_prefetch(first + stream * lines + i + 16);
      first[stream * lines + i] ^= 1;
    }
  }
}

}  // namespace

StatusOr<Trial> RunTrial(const std::string& address, int64_t parameters, bool on_nvme,
                         absl::FunctionRef<void()> while_open) try {
  std::vector<BFloat16> weights = Repeating(0, parameters);
  ReferenceAdamW reference(weights);
  offload::Job job({.address = address.empty() ? nullptr : address.c_str(),
                    .storage = on_nvme ? OFFLOAD_NVME : OFFLOAD_RAM},
                   {{.name = "doctor",
                     .shape = &parameters,
                     .dimensions = 1,
                     .dtype = OFFLOAD_BFLOAT16,
                     .weights = weights.data()}});
  Trial trial;
  for (int step = 1; step <= kTrialSteps; ++step) {
    const std::vector<BFloat16> gradient = Repeating(step, parameters);
    job.Send(0, gradient.data(), OFFLOAD_BFLOAT16);
    const double norm = job.Step({kTrialGroup}, {.max_grad_norm = 1}).grad_norm;
    job.Synchronize();
    trial.error = std::max(trial.error, std::abs(norm / reference.Step(step, gradient) - 1));
    trial.bytes_per_second = std::max(trial.bytes_per_second, (on_nvme ? 24.0 : 28.0) * parameters /
                                                                  job.LastStep().update_seconds);
  }
  std::vector<float> values(parameters);
  for (const offload_state state : {OFFLOAD_EXP_AVG_SQ, OFFLOAD_EXP_AVG, OFFLOAD_MASTER}) {
    job.Read(0, state, values.data());
    trial.error = std::max(trial.error, reference.ErrorOf(state - OFFLOAD_MASTER, values));
  }
  for (int64_t i = 0; i < parameters; ++i) {
    if (weights[i].bits != Narrow<BFloat16>(values[i]).bits) trial.error = 1;
  }
  while_open();
  return trial;
} catch (const offload::Error& error) {
  return absl::UnavailableError(error.what());
}

StatusOr<double> MeasureBandwidth(int64_t bytes, int threads) {
  const int64_t each = RoundUp(bytes / threads, kHugePageBytes);
  ASSIGN_OR_RETURN(const Mapping memory, Mapping::Create(-1, each * threads));
  double best = 0;
  for (int round = 0; round <= kTrialSteps; ++round) {
    const Clock::time_point start = Clock::now();
    std::vector<std::jthread> workers;
    workers.reserve(threads);
    for (int t = 0; t < threads; ++t)
      workers.emplace_back(FlipBits, memory.data() + t * each, each);
    workers.clear();
    best = std::max(best, 2.0 * memory.size() / SecondsSince(start));
  }
  return best;
}

}  // namespace offloadd
