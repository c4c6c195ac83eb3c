// A sample of a real fine-tune's weights, moments and gradients, as early_finetune.py writes it.
#ifndef TESTS_BENCH_RECORDED_FINETUNE_H_
#define TESTS_BENCH_RECORDED_FINETUNE_H_

#include <cmath>
#include <fstream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/dtype.h"

namespace offloadd {

struct RecordedFinetune {
  explicit RecordedFinetune(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    const auto read = [&]<typename T>(std::vector<T>& to, int64_t size) {
      to.resize(size);
      if (!file.read(reinterpret_cast<char*>(to.data()), size * sizeof(T))) {
        throw std::runtime_error("cannot read the recorded fine-tune " + path);
      }
    };
    std::vector<double> head;
    read(head, 5);
    count = std::llround(head[0]);
    first_step = std::llround(head[3]);
    lr = head[4];
    read(norms, std::llround(head[2]));
    for (std::vector<float>& state : states) read(state, count);
    read(gradients, std::llround(head[1]) * count);
  }

  int64_t steps() const { return std::ssize(gradients) / count; }
  std::span<const BFloat16> GradientOf(int64_t step) const {
    return std::span(gradients).subspan(step % steps() * count, count);
  }

  int64_t count, first_step;
  double lr;
  std::vector<double> norms;     // Of the whole model, from the first step on. It clipped at 1.
  std::vector<float> states[3];  // The master and the moments, before the first step.
  std::vector<BFloat16> gradients;
};

}  // namespace offloadd

#endif  // TESTS_BENCH_RECORDED_FINETUNE_H_
