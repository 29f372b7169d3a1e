// Whether this processor runs this build. It is all that may be called before that is known.
#include "call.h"

#ifdef __x86_64__
#include <cpuid.h>

EXPORTED __attribute__((target("no-avx"))) int oarlock_is_supported() {
  unsigned a, b, c, d, saved_registers;
  __cpuid(0, a, b, c, d);
  if (a < 7) return false;
  __cpuid(1, a, b, c, d);
  if (~c & (bit_FMA | bit_OSXSAVE | bit_AVX)) return false;
  asm("xgetbv" : "=a"(saved_registers), "=d"(d) : "c"(0));
  __cpuid_count(7, 0, a, b, c, d);
  if (~saved_registers & 0x6 || ~b & bit_AVX2) return false;
#ifdef __AVX512F__
  if (~saved_registers & 0xE0) return false;
  if (~b & (bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL)) return false;
#endif
#ifdef __AVX512BF16__
  if (a < 1) return false;
  __cpuid_count(7, 1, a, b, c, d);
  if (~a & 1 << 5) return false;
#endif
  return true;
}
#else
EXPORTED int oarlock_is_supported() { return true; }
#endif
