// A product so small that sharing it out, or packing its factors, would cost more than it saves.
#include "call.h"
#include "tiles.h"

// a @ b + bias on one thread. The settings say which factors are stored transposed.
KERNEL(small_product) {
  bool a_turned = call.flag(), b_turned = call.flag();
  Buffer a = call.input(ANY, ANY);
  Index rows = a.shape[a_turned], depth = a.shape[!a_turned];
  Buffer b = call.input(b_turned ? ANY : depth, b_turned ? depth : ANY);
  Index columns = b.shape[!b_turned];
  float *bias = call.optional_input(columns), *c = call.output(rows, columns);
  bool packs = b_turned || columns % LANES;
  if (!call.ok() || (packs && !call.reserve(packed_size(columns, depth), 0))) return;
  Right right = {b, columns};
  if (packs) {
    Stored stored = {b.data, b_turned ? depth : 1, b_turned ? 1 : columns};
    right = pack_right(call.shared(), stored, columns, depth);
  }
  Left left = {a, a_turned ? 1 : depth, a_turned ? rows : 1};
  multiply(rows, columns, depth, left, right, {c, columns, false, bias});
}
