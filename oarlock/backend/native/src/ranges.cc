#include "ranges.h"

#include "call.h"

KERNEL(range) {
  Buffer values = call.flat(false, ANY);
  float *x = values, *result = call.output(2);
  if (!call.ok()) return;
  Extremes found;
  for (Index at = 0, size = values.shape[0]; at < size; at += LANES) {
    Vec some = first_lanes(size - at) ? load(x + at, size - at) : splat(x[0]);
    found.add(some, some);
  }
  *(Range*)result = found.range();
}
