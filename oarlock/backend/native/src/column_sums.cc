#include "columns.h"

// A bias's gradient.
KERNEL(column_sums) {
  Buffer matrix = call.input(ANY, ANY);
  float *x = matrix, *totals = call.output(matrix.shape[1]);
  if (!call.ok()) return;
  Columns columns(matrix.shape[0], matrix.shape[1]);
  if (!call.reserve(columns.partial_size(), columns.own_size())) return;
  columns.sums(
      call, call.shared(),
      [=](Index at, Index, Index lanes, Vec& term, Vec&) INLINED { term = load(x + at, lanes); },
      [=](Index column, double total, double) { totals[column] = total; });
}
