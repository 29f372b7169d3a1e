// Sharing a kernel's tasks with the threads of XLA's pool.
#pragma once

#include "call.h"

// What one running kernel holds. Teams are never freed, so a thread that comes late finds no task.
struct alignas(128) Team {
  Index unclaimed;
  Index shares;
  void* body;
  void (*run)(void* body, Index task, Index thread);
  alignas(128) Index finished;
  // For each share of the tasks: the first that is left, and in the high half the end.
  struct alignas(128) {
    uint64_t left;
  } share[MOST_THREADS];
  alignas(128) bool is_taken;
  float* scratch;
  Index scratch_size;
};

Team* take_team();
void release_team(Team* team);

// How many threads may work on one kernel, the caller included.
Index count_threads(XLA_FFI_CallFrame* frame);

// While it lives, this thread takes subnormal numbers for 0, as XLA's own code does.
class FlushedSubnormals {
 public:
#ifdef __x86_64__
  FlushedSubnormals() : before_(_mm_getcsr()) { _mm_setcsr(before_ | 0x8040); }
  ~FlushedSubnormals() { _mm_setcsr(before_); }
#else
  FlushedSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(before_));
    asm volatile("msr fpcr, %0" ::"r"(before_ | 1 << 24));
  }
  ~FlushedSubnormals() { asm volatile("msr fpcr, %0" ::"r"(before_)); }
#endif

 private:
  uint64_t before_;
};
