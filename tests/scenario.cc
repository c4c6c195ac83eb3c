#include "tests/scenario.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <utility>

#include "kernels/move.h"
#include "kernels/update.h"
#include "offload_cpp.h"

namespace offloadd {
namespace {

constexpr int kSteps = 5;
constexpr double kMaxNorm = 50;
constexpr UpdateSettings kAdam = {.lr = 0.05, .weight_decay = 0.1};

using Floats = std::vector<float>;

std::mt19937 Random(std::initializer_list<uint32_t> key) {
  std::seed_seq seeds(key);
  return std::mt19937(seeds);
}

std::string BytesOf(const Floats& values, DType dtype) {
  std::string bytes(values.size() * SizeOf(dtype), 0);
  MoveOnHost({values.data(), bytes.data(), std::ssize(values)}, DType::kFloat32, dtype);
  return bytes;
}

void Cuda(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

struct Trained {
  std::string name;
  int64_t count;
  DType dtype, grad_dtype;
  Floats master, exp_avg, exp_avg_sq;  // Of the synchronous run.
  int64_t steps = 0;
  char* weights = nullptr;
};

struct Sending {
  size_t tensor;
  Floats gradient;
};

// What happens in the run: a pure function of the seed.
class Script {
 public:
  explicit Script(const ScenarioRank& where) : seed_(where.seed), world_size_(where.world_size) {
    auto random = Random({seed_});
    bucket_elements = 64 << random() % 5;
    tensors.resize(4 + random() % 9);
    const bool mixed = random() % 2 == 0;
    for (size_t t = 0; t < tensors.size(); ++t) {
      const int64_t sizes[] = {0, 1, 7, 33, 250, 700, 1500};
      Trained& tensor = tensors[t];
      tensor.name = "t" + std::to_string(t);
      tensor.count = t == 0 ? 3000 : sizes[random() % 7];
      tensor.dtype = mixed ? static_cast<DType>(1 + random() % 3) : DType::kBFloat16;
      tensor.grad_dtype = mixed && random() % 3 == 0 ? DType::kFloat32 : tensor.dtype;
      tensor.master = Integers(tensor.count, random);
      tensor.exp_avg = tensor.exp_avg_sq = Floats(tensor.count);
    }
  }

  int Passes(int step, int rank) const {
    const int changing = seed_ % 3 == 0 ? 1 : 1 + (step + static_cast<int>(seed_)) % 3;
    const int most = seed_ % 3 == 2 && step < 4 ? 3 : changing;  // So that the guess is right.
    return seed_ % 5 == 1 && (rank + step) % 2 == 1 ? most - 1 : most;
  }
  static bool Edits(int step) { return step == 3; }

  std::vector<Sending> Pass(int step, int pass, int rank) const {
    auto random = Random({seed_, static_cast<uint32_t>(step * 1000 + pass * 100 + rank)});
    const bool orderly = seed_ % 4 == 0;
    std::vector<Sending> sendings;
    for (size_t t = tensors.size(); t-- > 0;) {
      const bool unused = !orderly && (t + step) % 7 == 6;
      const int times = orderly ? 1 : std::array{0, 1, 1, 1, 1, 1, 1, 2}[random() % 8];
      for (int i = 0; i < times && !unused; ++i)
        sendings.push_back({t, Integers(tensors[t].count, random)});
    }
    if (!orderly && random() % 3 == 0) std::ranges::shuffle(sendings, random);
    if (step == 1 && pass == 0 && rank == world_size_ - 1 && seed_ % 2 == 1) {
      sendings.push_back({0, Floats(tensors[0].count, INFINITY)});
    }
    return sendings;
  }

  // Takes the synchronous run through a step, and returns its norm.
  double Advance(int step) {
    std::vector<Floats> sums(tensors.size());
    for (int rank = 0; rank < world_size_; ++rank) {
      for (int pass = 0; pass < Passes(step, rank); ++pass) {
        for (const auto& [t, gradient] : Pass(step, pass, rank)) {
          sums[t].resize(gradient.size());
          std::ranges::transform(sums[t], gradient, sums[t].begin(), std::plus());
        }
      }
    }
    double squares = 0;
    for (const Floats& sum : sums) {
      for (const double x : sum) squares += x * x;
    }
    const double norm = std::sqrt(squares) * (1.0 / world_size_);
    if (Edits(step)) std::ranges::fill(tensors[0].master, 0);
    for (size_t t = 0; t < tensors.size() && std::isfinite(norm); ++t) {
      if (sums[t].empty()) continue;
      Trained& x = tensors[t];
      UpdateSettings settings = kAdam;
      settings.step = ++x.steps;
      settings.gradient_scale = 1.0 / world_size_ * std::min(1.0, kMaxNorm / (norm + 1e-6));
      UndoRecord undo = {};
      ApplyUpdate(settings,
                  {{x.master.data(), x.exp_avg.data(), x.exp_avg_sq.data()},
                   nullptr,
                   sums[t].data(),
                   DType::kFloat32,
                   x.count},
                  undo);
    }
    return norm;
  }

  int64_t bucket_elements;
  std::vector<Trained> tensors;

 private:
  // Even eight ranks' repeated gradients sum to less than 256, which bf16 holds exactly.
  static Floats Integers(int64_t count, std::mt19937& random) {
    Floats values(count);
    for (float& value : values) value = static_cast<float>(static_cast<int>(random() % 7) - 3);
    return values;
  }

  const uint32_t seed_;
  const int world_size_;
};

// Never synchronizes before the end, so that only the library's own waits keep it right.
class Trainer {
 public:
  explicit Trainer(const ScenarioRank& where) : where_(where), script_(where) {
    Cuda(cudaSetDevice(where.device));
    for (cudaStream_t& stream : streams_)
      Cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    Cuda(cudaMalloc(reinterpret_cast<void**>(&device_), kDeviceBytes));
    Cuda(cudaHostRegister(pinned_.data(), pinned_.size(), cudaHostRegisterDefault));
  }

  ~Trainer() {
    for (cudaStream_t stream : streams_) {
      (void)cudaStreamSynchronize(stream);
      (void)cudaStreamDestroy(stream);
    }
    (void)cudaFree(device_);
    (void)cudaHostUnregister(pinned_.data());
  }

  void Run() {
    offload::Job job = Open();
    for (int step = 0; step < kSteps; ++step) {
      for (int pass = 0; pass < script_.Passes(step, where_.rank); ++pass) {
        Forward(job, step);
        Backward(job, script_.Pass(step, pass, where_.rank));
        if (script_.Passes(step, where_.rank) > 1) job.EndPass();
      }
      if (script_.Passes(step, where_.rank) == 0) job.Wait(0, streams_[0]);
      Look(0);  // Backward reads weights after its last gradient has gone.
      if (Script::Edits(step)) {
        const Trained& first = script_.tensors[0];
        Cuda(cudaMemsetAsync(first.weights, 0, first.count * SizeOf(first.dtype), streams_[0]));
      }
      const offload_step_result result =
          job.Step({{.lr = kAdam.lr,
                     .beta1 = kAdam.beta1,
                     .beta2 = kAdam.beta2,
                     .eps = kAdam.eps,
                     .weight_decay = kAdam.weight_decay}},
                   {.max_grad_norm = kMaxNorm, .stream = streams_[0]});
      const double norm = script_.Advance(step);
      Require(std::isfinite(norm) ? result.grad_norm == norm : result.skipped == 1,
              "the norm differs");
    }
    Check(job);
    // A trainer may leave in the middle of a pass, while its stream is far behind.
    for (int i = 0; i < 100; ++i) Cuda(cudaMemsetAsync(device_, 0, 1, streams_[0]));
    Backward(job, {{0, Floats(script_.tensors[0].count)}});
  }

 private:
  static constexpr int64_t kGradientBytes = 16 << 10;
  static constexpr int64_t kDeviceBytes = 128 << 10;

  static void Require(bool condition, const std::string& otherwise) {
    if (!condition) throw std::runtime_error(otherwise);
  }

  char* Pinned(size_t bytes) {
    Require(used_ + bytes <= pinned_.size(), "the test needs more pinned memory");
    return pinned_.data() + std::exchange(used_, used_ + bytes);
  }

  void Upload(char* to, const std::string& bytes, cudaStream_t stream) {
    char* from = Pinned(bytes.size());
    std::ranges::copy(bytes, from);
    Cuda(cudaMemcpyAsync(to, from, bytes.size(), cudaMemcpyDefault, stream));
  }

  offload::Job Open() {
    std::vector<offload_tensor> described;
    char* next = device_ + 2 * kGradientBytes;
    for (Trained& t : script_.tensors) {
      t.weights =
          std::exchange(next, next + (t.count + t.count % 2) * 4);  // Not always 16-aligned.
      Upload(t.weights, BytesOf(t.master, t.dtype), streams_[0]);
      described.push_back({.name = t.name.c_str(),
                           .shape = &t.count,
                           .dimensions = 1,
                           .dtype = static_cast<int>(t.dtype),
                           .grad_dtype = static_cast<int>(t.grad_dtype),
                           .weights = t.weights});
    }
    const offload_collective ranks = {.struct_size = sizeof ranks,
                                      .nccl_comm = where_.communicator};
    return {{.address = where_.address,
             .device = OFFLOAD_CUDA,
             .device_index = where_.device,
             .stream = streams_[0],
             .data_parallel = where_.communicator == nullptr ? nullptr : &ranks,
             .bucket_elements = script_.bucket_elements,
             .timeout_seconds = where_.timeout_seconds,
             .watch_weights = 1,
             .early_update = where_.seed % 4 == 3 ? OFFLOAD_EARLY_OFF : OFFLOAD_EARLY_ON},
            described};
  }

  // Queues a copy of the weights as a kernel would see them now, to be compared at the end.
  void Look(size_t t) {
    const Trained& tensor = script_.tensors[t];
    std::string expected = BytesOf(tensor.master, tensor.dtype);
    char* seen = Pinned(expected.size());
    Cuda(cudaMemcpyAsync(seen, tensor.weights, expected.size(), cudaMemcpyDefault, streams_[0]));
    looks_.emplace_back(seen, std::move(expected));
  }

  // Every other forward pass stops early, and leaves weights that nobody waited for.
  void Forward(offload::Job& job, int step) {
    for (size_t t = 0; t < script_.tensors.size() / (1 + step % 2); ++t) {
      job.Wait(static_cast<int64_t>(t), streams_[0]);
      Look(t);
    }
  }

  // Gradients come from two streams, and each is overwritten as soon as the contract allows.
  void Backward(offload::Job& job, const std::vector<Sending>& sendings) {
    for (const auto& [t, gradient] : sendings) {
      const DType dtype = script_.tensors[t].grad_dtype;
      char* scratch = device_ + t % 2 * kGradientBytes;
      cudaStream_t stream = streams_[t % 2];
      Upload(scratch, BytesOf(gradient, dtype), stream);
      job.Send(static_cast<int64_t>(t), scratch, static_cast<int>(dtype), stream);
      Cuda(cudaMemsetAsync(scratch, 0x7F, kGradientBytes, stream));
    }
  }

  void Check(offload::Job& job) {
    job.Synchronize();
    for (size_t t = script_.tensors.size(); t-- > 0;) Look(t);
    Cuda(cudaStreamSynchronize(streams_[0]));
    for (const auto& [seen, expected] : looks_) {
      Require(std::string_view(seen, expected.size()) == expected, "a pass saw the wrong weights");
    }
    for (size_t t = 0; t < script_.tensors.size(); ++t) {
      const Trained& tensor = script_.tensors[t];
      offload_state state = OFFLOAD_MASTER;
      for (const Floats* expected : {&tensor.master, &tensor.exp_avg, &tensor.exp_avg_sq}) {
        Floats values(tensor.count);
        job.Read(static_cast<int64_t>(t), state++, values.data());
        Require(values == *expected, "the state of " + tensor.name + " differs");
      }
    }
  }

  const ScenarioRank where_;
  Script script_;
  cudaStream_t streams_[2] = {};
  char* device_ = nullptr;  // Two gradients, then the weights.
  std::vector<char> pinned_ = std::vector<char>(4 << 20);
  size_t used_ = 0;
  std::vector<std::pair<const char*, std::string>> looks_;
};

}  // namespace

std::string RunScenario(const ScenarioRank& rank) {
  try {
    Trainer(rank).Run();
    return "";
  } catch (const std::exception& error) {
    return "seed " + std::to_string(rank.seed) + ", rank " + std::to_string(rank.rank) + " of " +
           std::to_string(rank.world_size) + ": " + error.what();
  }
}

}  // namespace offloadd
