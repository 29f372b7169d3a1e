#include "product.h"

namespace {

// In floats. A block of the right factor stays in a core's own cache while the rows stream by.
constexpr Index RIGHT_BLOCK = 96 * 1024, LEFT_BLOCK = 2048 * 1024, DEEPEST = 1024;
constexpr Index TASK_ROWS = 48;

// For a left factor that the tiles can read. A thread packs a block once for its tasks on it.
void by_blocks(Call& call, Index rows, Index columns, Index depth, Left a, Stored b, Result c) {
  Index height = b.packed_depth(depth), panels = ceil_div(columns, PANEL);
  Index blocks = ceil_div(panels, max(1, RIGHT_BLOCK / (height * PANEL)));
  // With few rows, packing is much of the work, and no two threads should pack the same block.
  bool is_flat = rows <= 8 * TASK_ROWS && panels >= call.threads();
  if (is_flat) blocks = min(panels, round_up(blocks, 2 * call.threads()));
  Index width = ceil_div(panels, blocks) * PANEL;
  // Otherwise each thread starts on a band of rows, which it takes through all the blocks.
  Index step = is_flat ? rows : TASK_ROWS, bands = is_flat ? 1 : call.threads();
  Index parts = ceil_div(rows, bands * step), in_a_band = ceil_div(columns, width) * parts;
  Index held[MOST_THREADS];
  for (Index& each : held) each = -1;
  call.parallel(bands * in_a_band, rows * height * ceil_div(columns, LANES), [&](Index task, Index thread) {
    Index first = task % in_a_band / parts * width;
    Index top = (task / in_a_band * parts + task % parts) * step;
    if (top >= rows) return;
    Index count = min(width, columns - first);
    if (held[thread] != first) {
      pack_right(call.own(thread), b.from(first, 0), count, depth);
      held[thread] = first;
    }
    Left left = {a.data + top * a.row_step, a.row_step, a.step};
    Result result = {c.data + top * c.row_step + first, c.row_step, c.adds,
                     c.bias ? c.bias + first : nullptr};
    auto* by_tiles = b.is_rounded ? multiply_pairs : (decltype(&multiply_pairs))multiply;
    by_tiles(min(step, rows - top), count, height, left, packed(call.own(thread), count, height),
             result);
  });
}

}  // namespace

void product(Call& call, Index rows, Index columns, Index depth, Stored a, Stored b, Result c) {
  // Stepping through a transposed factor misses the cache, unless it is small.
  bool packs_left = a.is_bfloat16 || a.is_rounded || (a.depth_step != 1 && depth > 64);
  Index deepest = DEEPEST / b.packed_depth(2) * 2;
  Index part = round_up(ceil_div(depth, ceil_div(depth, deepest)), 2);
  // Rows that lie a power of two apart would evict each other.
  Index row_step = round_up(a.packed_depth(part), 2 * LANES) + LANES;
  Index most_rows = packs_left ? ceil_div(rows, ceil_div(rows * row_step, LEFT_BLOCK)) : rows;
  if (!call.reserve(packs_left * most_rows * row_step, max(RIGHT_BLOCK, DEEPEST * PANEL))) return;
  for (Index top = 0; top < rows; top += most_rows) {
    Index count = min(most_rows, rows - top);
    for (Index k = 0; k < depth; k += part) {
      Index length = min(part, depth - k);
      Left left = {(const float*)a.from(top, k).data, a.line_step, a.depth_step};
      if (packs_left) {
        left = {call.shared(), row_step};
        call.parallel(ceil_div(count, 64), count * length / 2, [&](Index task, Index) {
          pack_left(call.shared() + 64 * task * row_step, row_step, a.from(top + 64 * task, k),
                    min(64, count - 64 * task), length);
        });
      }
      Result result = {c.data + top * c.row_step, c.row_step, c.adds || k > 0, c.bias};
      by_blocks(call, count, columns, length, left, b.from(0, k), result);
    }
  }
}

// a @ b + bias. The settings say which factors are stored transposed, and whether they are rounded
// to bfloat16. Either may be stored in bfloat16.
KERNEL(product) {
  constexpr uint64_t TYPES = 1 << XLA_FFI_DataType_F32 | 1 << XLA_FFI_DataType_BF16;
  bool a_turned = call.flag(), b_turned = call.flag(), is_rounded = call.flag();
  Buffer a = call.next(false, false, TYPES, ANY, ANY);
  Index rows = a.shape[a_turned], depth = a.shape[!a_turned];
  Buffer b = call.next(false, false, TYPES, b_turned ? ANY : depth, b_turned ? depth : ANY);
  Index columns = b.shape[!b_turned];
  float* bias = call.optional_input(columns);
  float* c = call.output(rows, columns);
  if (!call.ok()) return;
  Stored left = {a.data, a_turned ? 1 : depth, a_turned ? rows : 1,
                 a.type == XLA_FFI_DataType_BF16, is_rounded};
  Stored right = {b.data, b_turned ? depth : 1, b_turned ? 1 : columns,
                  b.type == XLA_FFI_DataType_BF16, is_rounded};
  product(call, rows, columns, depth, left, right, {c, columns, false, bias});
}
