// GELU: x times the normal distribution function of x, or times its approximation by tanh.
#include "call.h"

namespace {

struct Gate {
  Vec value, slope;
};

// (1 + tanh(u)) / 2 is sigmoid(2u).
INLINE Gate by_tanh(Vec x) {
  constexpr float LINEAR = 1.59576912f, CUBIC = LINEAR * 0.044715f;
  Vec square = x * x, value = sigmoid(x * (LINEAR + CUBIC * square));
  return {value, value * (1 - value) * (LINEAR + 3 * CUBIC * square)};
}

// Formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
INLINE Gate exactly(Vec x) {
  Vec density = 0.39894228f * exp(-0.5f * x * x), t = 1 / (1 + 0.2316419f * (x < 0 ? -x : x));
  Vec series = ((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f;
  Vec tail = density * t * (series * t + 0.319381530f);
  return {x < 0 ? tail : 1 - tail, density};
}

}  // namespace

// Given the gradient of the result, it gives that of x instead.
KERNEL(gelu) {
  constexpr Index STEP = 16384;
  bool is_approximate = call.flag();
  Buffer results = call.output(ANY, ANY);
  const Index size = results.size(), *n = results.shape;
  float *d_y = call.optional_input(n[0], n[1]), *x = call.input(n[0], n[1]), *result = results;
  if (!call.ok()) return;
  auto apply = [&](auto gate) {
    call.parallel(ceil_div(size, STEP), size, [=](Index task, Index) {
      for (Index at = task * STEP, end = min(size, at + STEP); at < end; at += LANES) {
        fetch_ahead(at, x, d_y, result);
        Vec v = load(x + at, end - at);
        Gate g = gate(v);
        v = d_y ? load(d_y + at, end - at) * (g.value + v * g.slope) : v * g.value;
        store(result + at, v, end - at);
      }
    });
  };
  if (is_approximate) return apply([](Vec v) INLINED { return by_tanh(v); });
  apply([](Vec v) INLINED { return exactly(v); });
}
