// An update equation, as a short list of operations that is run on one block of values at a time.
// One kernel says whether its results would be finite, and another stores them. Neither keeps an
// array, so a guarded update reads the weights twice and writes them once.
#include "call.h"

namespace {

constexpr Index BLOCK = 256, TASK = 32 * BLOCK, MOST_ARRAYS = 16, MOST_VALUES = 96;

enum Operation { ADD, SUB, MUL, DIV, MAX, MIN, SQRT, RSQRT, NEG, ABS, SIGN };

// Its values are numbered: first the arrays, then the single numbers, then what each step gives.
struct Equation {
  Index size = ANY, arrays, numbers, steps, results;
  const float *array[MOST_ARRAYS], *number;
  struct {
    Index operation, a, b;
  } step[MOST_VALUES];
  Index result[MOST_ARRAYS];

  explicit Equation(Call& call) {
    arrays = call.setting(1, MOST_ARRAYS), numbers = call.setting(1, MOST_VALUES - arrays);
    steps = call.setting(0, MOST_VALUES - arrays - numbers), results = call.setting(1, arrays);
    for (Index at = 0; at < steps; at++) {
      Index last = arrays + numbers + at - 1;
      step[at] = {call.setting(ADD, SIGN), call.setting(0, last), call.setting(0, last)};
    }
    for (Index at = 0; at < results; at++) {
      result[at] = call.setting(arrays + numbers, arrays + numbers + steps - 1);
    }
    for (Index at = 0; at < arrays; at++) {
      Buffer given = call.flat(false, size);
      array[at] = given, size = given.shape[0];
    }
    number = call.input(numbers);
  }

  // `use(which result, place, its values, their count)`, once a block's results are all known.
  template <class Use>
  void run(Call& call, Use use) const {
    if (!call.reserve(0, (numbers + steps) * BLOCK)) return;
    call.parallel(ceil_div(size, TASK), size * steps / 8, [&](Index task, Index thread) {
      const float* values[MOST_VALUES];
      float* own = call.own(thread);
      for (Index at = 0; at < numbers + steps; at++) values[arrays + at] = own + at * BLOCK;
      for (Index at = 0; at < numbers; at++) fill(own + at * BLOCK, number[at], BLOCK);
      for (Index first = task * TASK; first < min(size, (task + 1) * TASK); first += BLOCK) {
        Index count = min(BLOCK, size - first);
        for (Index at = 0; at < arrays; at++) values[at] = array[at] + first;
        for (Index at = 0; at < steps; at++) {
          for (Index each = at; each < arrays; each += steps) {
            for (Index j = 0; j < BLOCK; j += 16) fetch_ahead(j, values[each]);
          }
          compute(step[at].operation, values[step[at].a], values[step[at].b],
                  own + (numbers + at) * BLOCK, count);
        }
        for (Index at = 0; at < results; at++) use(at, first, values[result[at]], count);
      }
    });
  }

  static INLINE void compute(Index operation, const float* a, const float* b, float* to, Index count) {
    auto each = [=](auto function) INLINED {
      if (count == BLOCK) {
        UNROLL for (Index j = 0; j < BLOCK; j += LANES) store(to + j, function(load(a + j), load(b + j)));
        return;
      }
      for (Index j = 0; j < count; j += LANES) {
        store(to + j, function(load(a + j, count - j), load(b + j, count - j)));
      }
    };
    switch (operation) {
      case ADD: return each([](Vec x, Vec y) { return x + y; });
      case SUB: return each([](Vec x, Vec y) { return x - y; });
      case MUL: return each([](Vec x, Vec y) { return x * y; });
      case DIV: return each([](Vec x, Vec y) { return x / y; });
      case MAX: return each([](Vec x, Vec y) { return maximum(x, y); });
      case MIN: return each([](Vec x, Vec y) { return -maximum(-x, -y); });
      case SQRT: return each([](Vec x, Vec) { return sqrt(x); });
      case RSQRT: return each([](Vec x, Vec) { return 1 / sqrt(x); });
      case NEG: return each([](Vec x, Vec) { return -x; });
      case ABS: return each([](Vec x, Vec) { return (Vec)((Bits)x & 0x7FFFFFFF); });
      case SIGN: return each([](Vec x, Vec) { return x > 0 ? splat(1) : x < 0 ? splat(-1) : x; });
    }
  }
};

}  // namespace

// It gives 0, or NaN if a result is not finite.
KERNEL(update_check) {
  const Equation equation(call);
  float* verdict = call.output(1);
  bool is_bad = false;
  equation.run(call, [&](Index, Index, const float* values, Index count) INLINED {
    Vec zeros = {};
    for (Index j = 0; j < count; j += LANES) zeros += load(values + j, count - j) * 0;
    if (sum(zeros) != 0) __atomic_store_n(&is_bad, true, __ATOMIC_RELAXED);
  });
  if (call.ok()) *verdict = is_bad ? __builtin_nanf("") : 0;
}

// The results replace the first arrays, in their own memory, unless the last operand is not 0.
KERNEL(update) {
  const Equation equation(call);
  float *is_halted = call.input(1), *results[MOST_ARRAYS];
  for (Index at = 0; at < equation.results; at++) {
    results[at] = call.flat(true, equation.size);
    call.require(results[at] == equation.array[at], "An update must be made in place.");
  }
  if (!call.ok() || *is_halted) return;
  equation.run(call, [&](Index at, Index first, const float* values, Index count) INLINED {
    copy(results[at] + first, values, count);
  });
}
