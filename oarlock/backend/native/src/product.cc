#include "product.h"

#include "partial_sums.h"
#include "zero_rows.h"

namespace {

// In floats. A block of the right factor stays in a core's own cache while the rows stream by.
constexpr Index RIGHT_BLOCK = 144 * 1024, LEFT_BLOCK = 2048 * 1024, DEEPEST = 1024;
constexpr Index TASK_ROWS = 48;

// Rows that lie a power of two apart would evict each other.
constexpr Index row_step_for(Index depth) { return round_up(depth, 2 * LANES) + LANES; }

// A thread packs a block of the right factor once for its tasks on it. The left factor is either
// `ready` for the tiles, or is packed a few rows at a time.
void by_blocks(Call& call, Index rows, Index columns, Index depth, Left ready, Stored a, Stored b,
               Result c) {
  Index height = b.packed_depth(depth), panels = ceil_div(columns, PANEL);
  Index blocks = ceil_div(panels, max(1, RIGHT_BLOCK / (height * PANEL)));
  // With few rows, packing is much of the work, and no two threads should pack the same block.
  // Otherwise each thread starts on a band of rows, which it takes through all the blocks.
  bool is_flat = rows <= 8 * TASK_ROWS && panels >= call.threads();
  if (is_flat) blocks = min(panels, round_up(blocks, call.threads()));
  Index width = ceil_div(panels, blocks) * PANEL, bands = is_flat ? 1 : call.threads();
  Index parts = ceil_div(rows, bands * TASK_ROWS), in_a_band = ceil_div(columns, width) * parts;
  Index held[MOST_THREADS], work = rows * height * ceil_div(columns, LANES);
  for (Index& each : held) each = -1;
  call.parallel(bands * in_a_band, work, [&](Index task, Index thread) {
    Index first = task % in_a_band / parts * width, count = min(width, columns - first);
    Index top = (task / in_a_band * parts + task % parts) * TASK_ROWS;
    if (top >= rows) return;
    if (held[thread] != first) {
      pack_right(call.own(thread), b.from(first, 0), count, depth);
      held[thread] = first;
    }
    Left left = {call.own(thread) + RIGHT_BLOCK, row_step_for(height)};
    if (ready.data) {
      left = {ready.data + top * ready.row_step, ready.row_step, ready.step};
    } else {
      pack_left((float*)left.data, left.row_step, a.from(top, 0), min(TASK_ROWS, rows - top), depth);
    }
    Result result = c;
    result.data += first, result.bias += c.bias ? first : 0;
    Right right = packed(call.own(thread), count, height);
    Index some = min(TASK_ROWS, rows - top);
    if (a.lines) {
      return multiply_scattered(some, count, height, left, right, result, a.lines + top, b.is_rounded);
    }
    result.data += top * c.row_step;
    auto* by_tiles = b.is_rounded ? multiply_pairs : (decltype(&multiply_pairs))multiply;
    by_tiles(some, count, height, left, right, result);
  });
}

// Into the shared scratch memory. A task takes lines that adjoin in the source.
Left transposed(Call& call, Stored a, Index rows, Index depth) {
  constexpr Index STEP = 32;
  Index row_step = row_step_for(a.packed_depth(depth));
  call.parallel(ceil_div(depth, STEP), rows * depth / 2, [&](Index task, Index) {
    pack_left(call.shared() + a.packed_depth(STEP * task), row_step, a.from(0, STEP * task), rows,
              min(STEP, depth - STEP * task));
  });
  return {call.shared(), row_step};
}

// A small result from a long sum, as a narrow layer's weights get. The threads divide the sum, and
// the transposed left factor is read where it lies.
void by_parts(Call& call, Index rows, Index columns, Index depth, Stored a, Stored b, float* c) {
  constexpr Index STEP = 128;
  PartialSums sums(rows * columns, ceil_div(depth, 4 * STEP));
  if (!call.reserve(sums.scratch_size(), packed_size(columns, STEP))) return;
  call.parallel(sums.parts(), rows * depth * ceil_div(columns, LANES), [&](Index part, Index thread) {
    Index first = 4 * STEP * sums.first_item(part), end = min(depth, 4 * STEP * sums.first_item(part + 1));
    for (Index k = first; k < end; k += STEP) {
      Index length = min(STEP, end - k);
      multiply(rows, columns, length, {(const float*)a.from(0, k).data, 1, a.depth_step},
               pack_right(call.own(thread), b.from(0, k), columns, length),
               {sums.place(part, c, call.shared()), columns, k > first});
    }
  });
  sums.add_up(call, c, call.shared());
}

}  // namespace

void product(Call& call, Index rows, Index columns, Index depth, Stored a, Stored b, Result c) {
  // Stepping through a transposed factor misses the cache, unless it is shallow.
  bool turns = a.depth_step != 1 && depth > 64;
  bool packs = a.is_bfloat16 || a.is_rounded || a.lines || a.depths;
  bool is_whole = c.row_step == columns && !c.adds && !c.bias && !c.to_addend;
  if (turns && !packs && is_whole && rows * columns <= 32768 && depth >= 2048) {
    return by_parts(call, rows, columns, depth, a, b, c.data);
  }
  Index deepest = DEEPEST / b.packed_depth(2) * 2;
  Index part = round_up(ceil_div(depth, ceil_div(depth, deepest)), 2);
  Index row_step = row_step_for(a.packed_depth(part));
  Index most_rows = turns ? ceil_div(rows, ceil_div(rows * row_step, LEFT_BLOCK)) : rows;
  if (!call.reserve(turns * most_rows * row_step, RIGHT_BLOCK + TASK_ROWS * row_step)) return;
  for (Index top = 0; top < rows; top += most_rows) {
    for (Index k = 0; k < depth; k += part) {
      Index count = min(most_rows, rows - top), length = min(part, depth - k);
      Stored some = a.from(top, k);
      Left ready = {packs ? nullptr : (const float*)some.data, a.line_step, a.depth_step};
      if (turns) ready = transposed(call, some, count, length);
      Result result = c;
      result.data += top * c.row_step, result.adds |= k > 0;
      by_blocks(call, count, columns, length, ready, some, b.from(0, k), result);
    }
  }
}

// a @ b + bias + addend. The settings say which factors are stored transposed, whether they are
// rounded to bfloat16, and whether a (1) or b (2) is a gradient. Either may be stored in bfloat16.
KERNEL(product) {
  constexpr uint64_t TYPES = 1 << XLA_FFI_DataType_F32 | 1 << XLA_FFI_DataType_BF16;
  bool a_turned = call.flag(), b_turned = call.flag(), is_rounded = call.flag();
  Index gradient = call.setting(0, 2);
  Buffer a = call.next(false, false, TYPES, ANY, ANY);
  Index rows = a.shape[a_turned], depth = a.shape[!a_turned];
  Buffer b = call.next(false, false, TYPES, b_turned ? ANY : depth, b_turned ? depth : ANY);
  Index columns = b.shape[!b_turned];
  float *bias = call.optional_input(columns), *addend = call.optional_input(rows, columns);
  float* c = call.output(rows, columns);
  if (!call.ok()) return;
  Stored left = {a.data, a_turned ? 1 : depth, a_turned ? rows : 1,
                 a.type == XLA_FFI_DataType_BF16, is_rounded};
  Stored right = {b.data, b_turned ? depth : 1, b_turned ? 1 : columns,
                  b.type == XLA_FFI_DataType_BF16, is_rounded};
  NonzeroRows kept;
  bool may_skip = gradient && !bias && min(min(rows, columns), depth) >= LANES;
  if (may_skip && gradient == 1 && !a_turned && kept.find(call, a, b, false)) {
    kept.clear_others(call, c, addend, columns);
    left.lines = kept.places(), rows = kept.count();
  } else if (may_skip && a_turned && !b_turned &&
             (gradient == 1 ? kept.find(call, a, b, true) : kept.find(call, b, a, true))) {
    left.depths = right.depths = kept.places(), depth = kept.count();
  }
  Result result = {c, columns, false, bias, addend ? addend - c : 0};
  if (call.ok()) product(call, rows, columns, depth, left, right, result);
}
