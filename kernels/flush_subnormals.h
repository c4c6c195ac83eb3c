#ifndef KERNELS_FLUSH_SUBNORMALS_H_
#define KERNELS_FLUSH_SUBNORMALS_H_

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace offloadd {

// While alive, makes this thread treat subnormal floats as zero. The moments of an embedding row
// that gets no gradient decay into that range and stay there, where many CPUs are very slow.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(Get()) { Set(saved_ | kFlush); }
  ~FlushSubnormals() { Set(saved_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // FTZ and DAZ
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;  // FZ
  static uint64_t Get() { return __builtin_aarch64_get_fpcr(); }
  static void Set(uint64_t mode) { __builtin_aarch64_set_fpcr(mode); }
#else
#error "offloadd runs on x86-64 and AArch64"
#endif
  uint64_t saved_;
};

}  // namespace offloadd

#endif  // KERNELS_FLUSH_SUBNORMALS_H_
