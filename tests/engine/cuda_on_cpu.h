// Enough of CUDA to run our kernels on the CPU: a block is a set of fibres that take turns at each __syncthreads.
#include <ucontext.h>
#include <xmmintrin.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

using std::sqrt;

#define __device__
#define __global__
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx, gridDim;
static ucontext_t scheduler;
static std::vector<ucontext_t> fibres;
static std::function<void()> body;
static unsigned running;

inline void __syncthreads() { swapcontext(&fibres[threadIdx.x], &scheduler); }
template <typename To, typename From> To same_bits(From from) { To to; std::memcpy(&to, &from, sizeof to); return to; }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float half_to_float(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short float_to_half(float value) { return same_bits<unsigned short>((_Float16)value); }

template <typename... Arguments, size_t... I>
void launch(void (*kernel)(Arguments...), unsigned blocks, unsigned threads, void** arguments, std::index_sequence<I...>) {
  const size_t stack_size = 32768;
  std::vector<char> stacks(threads * stack_size);
  body = [=] { kernel(*(Arguments*)arguments[I]...); };
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | 0x8040);  // Subnormal inputs and results are 0, as CuPy always compiles with -ftz=true.
  fibres.resize(threads);
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (unsigned i = 0; i < threads; ++i) {
      getcontext(&fibres[i]);
      fibres[i].uc_stack = {&stacks[i * stack_size], 0, stack_size};
      fibres[i].uc_link = &scheduler;
      makecontext(&fibres[i], [] { body(); --running; }, 0);
    }
    for (running = threads; running;)
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) swapcontext(&scheduler, &fibres[threadIdx.x]);
  }
  _mm_setcsr(mode);
}

template <typename... Arguments> void launch(void (*kernel)(Arguments...), unsigned blocks, unsigned threads, void** arguments) {
  launch(kernel, blocks, threads, arguments, std::index_sequence_for<Arguments...>());
}

#define EXPORT(kernel) \
  extern "C" void run_##kernel(unsigned blocks, unsigned threads, void** arguments) { launch(kernel, blocks, threads, arguments); }
