// Sums of a table's rows by sequence, and their update. The time goes in waiting for memory, and
// the other cores are left to the reader.
#include "call.h"

namespace {

constexpr Index ROWS_AHEAD = 48;

struct Bags {
  Buffer table, ids, lengths;

  explicit Bags(Call& call) {
    table = call.input(ANY, ANY);
    ids = call.next(false, false, 1 << XLA_FFI_DataType_S32, ANY);
    lengths = call.next(false, false, 1 << XLA_FFI_DataType_S32, ANY);
  }

  // `body(sequence, row)` for each id in turn. One that is out of range counts as the nearest.
  template <class Body>
  void for_each(float* rows, Body body) const {
    Index width = table.shape[1], count = ids.shape[0], at = 0;
    auto row = [&](Index place) {
      return rows + clamp(((int32_t*)ids.data)[place], 0, table.shape[0] - 1) * width;
    };
    for (Index sequence = 0; sequence < lengths.shape[0]; sequence++) {
      for (Index end = min(count, at + ((int32_t*)lengths.data)[sequence]); at < end; at++) {
        const float* later = row(min(at + ROWS_AHEAD, count - 1));
        for (Index i = 0; i < min(width, 128); i += 16) __builtin_prefetch(later + i);
        body(sequence, row(at));
      }
    }
  }
};

}  // namespace

KERNEL(summed_rows) {
  Bags bags(call);
  Index width = bags.table.shape[1];
  Buffer sums = call.output(bags.lengths.shape[0], width);
  if (!call.ok()) return;
  fill(sums, 0, sums.size());
  bags.for_each(bags.table, [&](Index sequence, float* row) INLINED {
    add((float*)sums + sequence * width, row, width);
  });
}

KERNEL(added_to_rows) {
  Bags bags(call);
  Index width = bags.table.shape[1];
  float* changes = call.input(bags.lengths.shape[0], width);
  float* table = call.output(bags.table.shape[0], width);
  if (!call.ok()) return;
  if (table != bags.table.data) copy(table, bags.table, bags.table.size());
  bags.for_each(table, [&](Index sequence, float* row) INLINED {
    add(row, changes + sequence * width, width);
  });
}
