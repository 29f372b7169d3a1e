// A sum over the batch, made in parts whose number depends on shapes alone. So its order is fixed.
#pragma once

#include "call.h"

class PartialSums {
 public:
  // `size` floats are summed over `items`. Other work is divided in `tasks` already.
  PartialSums(Index size, Index items, Index tasks = 1)
      : size_(size), items_(items), parts_(clamp(min(16 / tasks, MOST_FLOATS / size), 1, items)) {}

  Index parts() const { return parts_; }
  Index first_item(Index part) const { return part * items_ / parts_; }
  Index scratch_size() const { return (parts_ - 1) * size_; }

  // The first part is made in the result itself.
  float* place(Index part, float* result, float* scratch) const {
    return part ? scratch + (part - 1) * size_ : result;
  }

  void add_up(Call& call, float* result, const float* scratch) const {
    constexpr Index STEP = 2048;
    if (parts_ == 1) return;
    call.parallel(ceil_div(size_, STEP), size_ * parts_ / 4, [&](Index task, Index) {
      for (Index at = task * STEP; at < min((task + 1) * STEP, size_); at += LANES) {
        Vec total = load(result + at, size_ - at);
        for (Index part = 1; part < parts_; part++) {
          total += load(scratch + (part - 1) * size_ + at, size_ - at);
        }
        store(result + at, total, size_ - at);
      }
    });
  }

 private:
  static constexpr Index MOST_FLOATS = 1 << 20;
  Index size_, items_, parts_;
};
