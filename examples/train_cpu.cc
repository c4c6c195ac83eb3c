// Fits a linear model through offloadd, on the CPU. With no daemon running, the library starts one.
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "offload_cpp.h"

namespace {

constexpr int64_t kFeatures = 100;
constexpr int kBatch = 32;
constexpr int kSteps = 300;
constexpr offload_group kAdamW = {.lr = 0.05, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8};

// Returns the mean squared error on a fresh batch whose target is the sum of the features.
float ForwardAndBackward(const std::vector<float>& weights, std::vector<float>& gradient,
                         std::mt19937& random) {
  std::normal_distribution<float> normal;
  std::vector<float> x(kFeatures);
  gradient.assign(kFeatures, 0);
  float loss = 0;
  for (int sample = 0; sample < kBatch; ++sample) {
    for (float& feature : x) feature = normal(random);
    const float error = std::inner_product(x.begin(), x.end(), weights.begin(), 0.0F) -
                        std::reduce(x.begin(), x.end());
    loss += error * error / kBatch;
    for (int i = 0; i < kFeatures; ++i) gradient[i] += 2 * error * x[i] / kBatch;
  }
  return loss;
}

}  // namespace

int main() try {
  std::vector<float> weights(kFeatures), gradient;
  std::mt19937 random(1);
  offload::Job job({}, {{.name = "weights",
                         .shape = &kFeatures,
                         .dimensions = 1,
                         .dtype = OFFLOAD_FLOAT32,
                         .weights = weights.data()}});
  for (int step = 1; step <= kSteps; ++step) {
    job.Wait(0);
    const float loss = ForwardAndBackward(weights, gradient, random);
    job.Send(0, gradient.data(), OFFLOAD_FLOAT32);
    const offload_step_result result = job.Step({kAdamW}, {.max_grad_norm = 10});
    if (step == 1 || step % 100 == 0)
      printf("step %d: loss %.6f, norm %.6f\n", step, loss, result.grad_norm);
  }
  return 0;
} catch (const std::exception& error) {
  (void)fprintf(stderr, "%s\n", error.what());
  return 1;
}
