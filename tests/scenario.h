// A seeded, awkward training run on CUDA, checked bit for bit against a synchronous one. It uses
// only the C API and the CUDA runtime, so the same code runs in the simulation and on a real GPU.
#ifndef TESTS_SCENARIO_H_
#define TESTS_SCENARIO_H_

#include <cstdint>
#include <string>

namespace offloadd {

struct ScenarioRank {
  uint32_t seed = 0;
  int rank = 0;
  int world_size = 1;
  int device = 0;
  void* communicator = nullptr;  // Null for one rank without NCCL.
  const char* address = nullptr;
  double timeout_seconds = 60;
};

// Returns what went wrong first, or nothing.
//
// The run has mixed dtypes, tensors that are empty or span buckets, several passes per step,
// gradients that are missing, early, late or repeated on some ranks, an overflow, and weights that
// the trainer edits. Gradients are small integers, so their sums are exact in any order.
std::string RunScenario(const ScenarioRank& rank);

}  // namespace offloadd

#endif  // TESTS_SCENARIO_H_
