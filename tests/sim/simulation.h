// A SIMULATION of the CUDA runtime and NCCL, linked in place of the real ones under the library's
// own CUDA and NCCL code. It shows whether that code keeps their rules, and nothing about speed.
//
// Each stream is a thread that takes seeded pauses. Device pointers point at memory that faults
// when host code touches it. The kernels are compiled from their own source, and run thread by
// thread.
#ifndef TESTS_SIM_SIMULATION_H_
#define TESTS_SIM_SIMULATION_H_

#include <cuda_runtime_api.h>

#include <functional>
#include <string>
#include <vector>

namespace offloadd::sim {

inline constexpr int kDevices = 8;

struct Settings {
  uint32_t seed = 0;
  int64_t pinnable_bytes =
      INT64_MAX;  // The largest range that can be pinned, but for the trainer's.
};

struct Report {
  std::vector<std::string> violations;  // Broken rules, leaks among them.
  int64_t blocking_copies = 0;          // With pageable memory, on a stream that had work queued.
  std::vector<int64_t> pinned_sizes;
  int64_t peak_device_bytes[kDevices] = {};
};

// Nothing may be running at either call.
void Begin(Settings settings);
Report End();

// One for each rank, on the device of that number. They last until the next call.
std::vector<void*> NewCommunicators(int size, bool blocking);

// From now on every communicator reports that a peer's process has gone.
void ReportDeath();
// From each rank's call of this number on, counting from zero, collectives end at once and leave
// their buffers as they were, and nothing reports it. That is what a stream sees of a dead peer.
void LoseCollectivesFrom(int64_t position);
int64_t CollectivesIssued(void* communicator);

bool WasAborted(void* communicator);

// For the simulation's own files.
void Violation(const std::string& what);
void Enqueue(cudaStream_t stream, std::function<void()> work);
bool IsIdle(cudaStream_t stream);
int CurrentDevice();
void CheckStream(cudaStream_t stream, int device);
const Settings& CurrentSettings();
void BeginMemory();
void EndMemory(Report& report);
cudaError_t Fail(cudaError_t error);

// Where a live range of `device`'s memory really is. Otherwise a violation, and null.
char* Backing(const void* pointer, size_t bytes, int device);
bool IsDevicePointer(const void* pointer);

}  // namespace offloadd::sim

#endif  // TESTS_SIM_SIMULATION_H_
