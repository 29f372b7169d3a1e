// Fetching an array ahead of its use, a few lines at a time between pieces of arithmetic.
#pragma once

#include "vector.h"

// The processor's own prefetcher idles during the arithmetic, and loses track of many rows at once.
class Prefetcher {
 public:
  explicit Prefetcher(const float* from) : next_(from), end_(from) {}

  // What lies before `end` is to be fetched within so many steps.
  void aim(const float* end, Index steps) {
    end_ = end, stride_ = round_up(ceil_div(max(0, end - next_), steps), LINE);
  }

  INLINE void step() {
    const float* stop = next_ + clamp(end_ - next_, 0, stride_);
    for (; next_ < stop; next_ += LINE) __builtin_prefetch(next_, 0, 2);
  }

  void fetch(const float* end) { aim(end, 1), step(); }

 private:
  static constexpr Index LINE = 16;
  const float *next_, *end_;
  Index stride_ = 0;
};
