// A product so small that packing its factors, or waking a thread, would cost more than it saves.
#include "call.h"
#include "tiles.h"

// a @ b + bias. The settings say which factors are stored transposed. The tasks go by rows of the
// largest matrix, so that a core finds the weights that it has updated still in its own cache.
KERNEL(small_product) {
  constexpr Index TASK_ROWS = 48, LONG_SUM = 256;
  bool a_turned = call.flag(), b_turned = call.flag();
  Buffer a = call.input(ANY, ANY);
  Index rows = a.shape[a_turned], depth = a.shape[!a_turned];
  Buffer b = call.input(b_turned ? ANY : depth, b_turned ? depth : ANY);
  Index columns = b.shape[!b_turned];
  float *bias = call.optional_input(columns), *c = call.output(rows, columns);
  if (!call.ok()) return;
  bool packs = b_turned || columns % LANES, in_halves = depth >= max(LONG_SUM, 2 * rows);
  Index right_size = packs ? packed_size(columns, depth) : 0;
  if (!call.reserve(right_size + in_halves * rows * columns, 0)) return;
  Right right = {b, columns};
  if (packs) {
    Stored stored = {b.data, b_turned ? depth : 1, b_turned ? 1 : columns};
    right = pack_right(call.shared(), stored, columns, depth);
  }
  const Left left = {a, a_turned ? 1 : depth, a_turned ? rows : 1};
  Index work = rows * depth * ceil_div(columns, LANES);
  call.spare_a_core();
  if (!in_halves) {
    return call.parallel(ceil_div(rows, TASK_ROWS), work, [&](Index task, Index) {
      Index top = task * TASK_ROWS;
      multiply(min(TASK_ROWS, rows - top), columns, depth,
               {left.data + top * left.row_step, left.row_step, left.step}, right,
               {c + top * columns, columns, false, bias});
    });
  }
  float* second = call.shared() + right_size;
  call.parallel(2, work, [&](Index half, Index) {
    Index k = half * (depth / 2);
    multiply(rows, columns, half ? depth - k : depth / 2,
             {left.data + k * left.step, left.row_step, left.step},
             {right.data + k * right.row_step, right.row_step, right.panel_step},
             {half ? second : c, columns, false, half ? nullptr : bias});
  });
  add(c, second, rows * columns);
}
