// Trains until it has made STEPS steps or a file named "stop" appears, and prints a hash of the
// state. usage: trainer STEPS [nvme]
#include <offload_cpp.h>

#include <filesystem>
#include <fstream>
#include <iostream>

int main(int argc, char** argv) try {
  constexpr int64_t kCount = 1 << 20;
  std::vector<float> weights(kCount, 1), values(kCount);
  offload::Job job({.storage = argc > 2 ? OFFLOAD_NVME : OFFLOAD_RAM},
                   {{.name = "w",
                     .shape = &kCount,
                     .dimensions = 1,
                     .dtype = OFFLOAD_FLOAT32,
                     .weights = weights.data()}});
  int step = 0;
  for (; step < std::stoi(argv[1]) && !std::filesystem::exists("stop"); ++step) {
    job.Wait(0);
    for (int64_t i = 0; i < kCount; ++i)
      values[i] = weights[i] - static_cast<float>((i + step) & 15);
    job.Send(0, values.data(), OFFLOAD_FLOAT32);
    job.Step({{.lr = 0.01, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8}}, {.max_grad_norm = 1});
    std::ofstream("steps", std::ios::app) << '.';
  }
  std::string bits;
  for (const offload_state state : {OFFLOAD_MASTER, OFFLOAD_EXP_AVG, OFFLOAD_EXP_AVG_SQ}) {
    job.Read(0, state, values.data());
    bits.append(reinterpret_cast<const char*>(values.data()), kCount * sizeof(float));
  }
  bits.append(reinterpret_cast<const char*>(weights.data()), kCount * sizeof(float));
  std::cout << step << " " << std::hash<std::string>()(bits) << "\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
