// Arrays with guards, and a loop over the CPU's SIMD targets, for the kernel tests.
#ifndef KERNELS_TEST_ARRAYS_H_
#define KERNELS_TEST_ARRAYS_H_

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <random>
#include <vector>

#include "hwy/targets.h"
#include "kernels/dtype.h"

namespace offloadd {

inline constexpr DType kAllDTypes[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
inline constexpr int64_t kLengths[] = {0, 1, 7, 15, 17, 31, 32, 33, 105, 2145};

template <typename Fn>
void ForEachTarget(Fn fn) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    fn(target);
  }
  hwy::SetSupportedTargetsForTest(0);
}

// Lives in shared memory, so that a forked child's writes show. It starts `shift` elements past a
// page boundary, and checks on destruction that the bytes around it are untouched.
class TestArray {
 public:
  TestArray(DType dtype, int64_t count, int64_t shift = 0)
      : dtype_(dtype), count_(count), size_(2 * kPage + (shift + count) * SizeOf(dtype)) {
    base_ = static_cast<char*>(
        mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    data_ = base_ + kPage + shift * SizeOf(dtype);
    std::fill_n(base_, size_, kGuard);
    std::fill(data_, end(), 0);
  }
  ~TestArray() {
    EXPECT_EQ(std::count(base_, data_, kGuard), data_ - base_) << "wrote before the array";
    EXPECT_EQ(std::count(end(), base_ + size_, kGuard), kPage) << "wrote past the array";
    munmap(base_, size_);
  }
  TestArray(const TestArray&) = delete;
  TestArray& operator=(const TestArray&) = delete;

  void* data() { return data_; }
  float* floats() { return reinterpret_cast<float*>(data_); }
  std::vector<char> bytes() const { return {data_, end()}; }

  float Get(int64_t i) const {
    return WithType(dtype_, [&]<typename T>(T) { return Widen(reinterpret_cast<T*>(data_)[i]); });
  }
  void Set(int64_t i, float x) {
    WithType(dtype_, [&]<typename T>(T) { reinterpret_cast<T*>(data_)[i] = Narrow<T>(x); });
  }
  void Randomize(uint32_t seed) {
    std::mt19937 random(seed);
    std::normal_distribution<float> normal;
    for (int64_t i = 0; i < count_; ++i) Set(i, normal(random));
  }

  // Runs `fn` in a child process that dies at its first write to page `page` of this array.
  template <typename Fn>
  void DieOnWritingPage(int64_t page, Fn fn) {
    const pid_t child = fork();
    if (child == 0) {
      (void)signal(SIGSEGV, [](int) { (void)raise(SIGKILL); });
      mprotect(base_ + (1 + page) * kPage, kPage, PROT_READ);
      fn();
      _exit(0);
    }
    int status = 0;
    waitpid(child, &status, 0);
    ASSERT_TRUE(WIFSIGNALED(status));
  }

 private:
  static constexpr int64_t kPage = 4096;
  static constexpr char kGuard = 0x5A;
  char* end() const { return data_ + count_ * SizeOf(dtype_); }

  DType dtype_;
  int64_t count_, size_;
  char* base_;
  char* data_;
};

}  // namespace offloadd

#endif  // KERNELS_TEST_ARRAYS_H_
