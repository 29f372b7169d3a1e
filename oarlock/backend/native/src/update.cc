// An update equation, as a short list of operations that is run on one block of values at a time.
// One kernel says whether its results would be finite, and another stores them. Neither keeps an
// array, so a guarded update reads the weights twice and writes them once. Where the ranges of the
// arrays are known, they may settle the first question with no reading.
#include "call.h"
#include "ranges.h"
#include "tiles.h"

namespace {

// A block lies in registers from one step to the next.
constexpr Index VECTORS = LANES == 8 ? 8 : 16, BLOCK = VECTORS * LANES;
constexpr Index TASK = 8192, MOST_ARRAYS = 16, MOST_VALUES = 96;

enum Operation { ADD, SUB, MUL, DIV, MAX, MIN, SQRT, RSQRT, NEG, ABS, SIGN };

struct Step {
  Index operation, a, b;
  // Whether `a` is loaded. If not, it is the step before, and may have been the second operand.
  bool loads = false, is_swapped = false;
  bool is_stored = false, is_result = false;
  // The array that it is stored in, if no later step reads that.
  Index replaces = ANY;
};

template <class Function>
INLINE void apply(Vec (&block)[VECTORS], const float* other, Function function) {
  UNROLL for (Index v = 0; v < VECTORS; v++) block[v] = function(block[v], load(other + v * LANES));
}

// A table of jumps would be predicted less well than these branches.
INLINE void compute(const Step& step, Vec (&block)[VECTORS], const float* other) {
  auto is = [&](Operation it) INLINED { return 1 << step.operation & 1 << it; };
  if (is(MUL)) return apply(block, other, [](Vec x, Vec y) { return x * y; });
  if (is(ADD)) return apply(block, other, [](Vec x, Vec y) { return x + y; });
  if (step.is_swapped) {
    if (is(SUB)) return apply(block, other, [](Vec y, Vec x) { return x - y; });
    if (is(DIV)) return apply(block, other, [](Vec y, Vec x) { return x / y; });
  }
  if (is(SUB)) return apply(block, other, [](Vec x, Vec y) { return x - y; });
  if (is(DIV)) return apply(block, other, [](Vec x, Vec y) { return x / y; });
  if (is(SQRT)) return apply(block, other, [](Vec x, Vec) { return sqrt(x); });
  if (is(MAX)) return apply(block, other, [](Vec x, Vec y) { return maximum(x, y); });
  if (is(MIN)) return apply(block, other, [](Vec x, Vec y) { return -maximum(-x, -y); });
  if (is(RSQRT)) return apply(block, other, [](Vec x, Vec) { return 1 / sqrt(x); });
  if (is(NEG)) return apply(block, other, [](Vec x, Vec) { return -x; });
  if (is(ABS)) return apply(block, other, [](Vec x, Vec) { return (Vec)((Bits)x & 0x7FFFFFFF); });
  apply(block, other, [](Vec x, Vec) { return x > 0 ? splat(1) : x < 0 ? splat(-1) : x; });
}

// Of all that a step can give. Rounding keeps the order of numbers, so the ends bound the rest.
Range range_of(const Step& step, Range a, Range b) {
  constexpr Range UNKNOWN = {-INFINITE, INFINITE};
  if (step.operation == DIV && (step.is_swapped ? a : b).has_zero()) return UNKNOWN;
  Vec block[VECTORS] = {};
  float others[BLOCK] = {};
  // A root and a magnitude have their end at 0, if that lies inside.
  float lefts[] = {a.low, a.high, a.has_zero() ? 0 : a.low}, rights[] = {b.low, b.high};
  for (Index at = 0; at < 6; at++) {
    block[at] = splat(lefts[at / 2]), others[at * LANES] = rights[at % 2];
  }
  compute(step, block, others);
  Range found = {INFINITE, -INFINITE};
  for (Index at = 0; at < 6; at++) {
    float value = block[at][0];
    if (value - value != 0) return UNKNOWN;
    found = {value < found.low ? value : found.low, value > found.high ? value : found.high};
  }
  return found;
}

// Its values are numbered: first the arrays, then the single numbers, then what each step gives.
class Equation {
 public:
  Index size = ANY, results;
  float* array[MOST_ARRAYS];

  Equation(Call& call, bool stores) : stores_(stores) {
    if ((is_small_ = call.flag())) call.spare_a_core();
    const bool has_product = call.flag();
    arrays_ = call.setting(1, MOST_ARRAYS), numbers_ = call.setting(1, MOST_VALUES - arrays_);
    const Index given = arrays_ + numbers_;
    steps_ = call.setting(0, MOST_VALUES - given), results = call.setting(1, arrays_ - has_product);
    Index last_reader[MOST_VALUES] = {};
    for (Index at = 0; at < steps_; at++) {
      Index last = given + at - 1, operation = call.setting(ADD, SIGN);
      Index a = call.setting(0, last), b = call.setting(0, last);
      if (operation >= SQRT) b = a;
      bool loads = !at || (a != last && b != last), is_swapped = !loads && a != last;
      Step& step = step_[at] = {operation, is_swapped ? b : a, is_swapped ? a : b, loads, is_swapped};
      if (step.loads && step.a >= given) step_[step.a - given].is_stored = true;
      if (operation < SQRT && step.b >= given) step_[step.b - given].is_stored = true;
      last_reader[a] = last_reader[b] = at;
    }
    for (Index at = 0; at < results; at++) {
      result_[at] = call.setting(given, given + steps_ - 1);
      if (!call.ok()) break;
      Step& step = step_[result_[at] - given];
      step.is_result = true, step.is_stored |= stores;
      if (stores && last_reader[at] <= result_[at] - given) step.replaces = at;
    }
    for (Index at = 0; at < arrays_ - has_product; at++) {
      Buffer found = call.flat(false, size);
      array[at] = found, size = found.shape[0];
    }
    if (has_product) {
      a_ = call.input(ANY, ANY), b_ = call.input(a_.shape[0], ANY);
      call.require(a_.shape[1] * b_.shape[1] == size, "An update's gradient has the wrong shape.");
    }
    number_ = call.input(numbers_);
  }

  Index arrays() const { return arrays_; }

  // Whether the results are finite for any arrays within these ranges.
  bool is_surely_finite(const Range* of_arrays) const {
    Range ranges[MOST_VALUES];
    for (Index at = 0, given = arrays_ + numbers_; at < given + steps_; at++) {
      if (at < given) {
        const float* number = number_ + (at - arrays_);
        ranges[at] = at < arrays_ ? of_arrays[at] : Range{*number, *number};
      } else {
        const Step& step = step_[at - given];
        ranges[at] = range_of(step, ranges[step.a], ranges[step.b]);
      }
      if (!ranges[at].is_finite()) return false;
    }
    return true;
  }

  // Whether all results are finite, if it does not store them. It may also find their `ranges`.
  bool run(Call& call, Range* ranges = nullptr) const {
    bool is_bad = false;
    const Index depth = a_.shape[0], rows = a_.shape[1], columns = b_.shape[1];
    const Index height = depth ? round_up(ceil_div(TASK / 4, columns), 12) : 0;
    const Index length = depth ? height * columns : TASK;
    const Index room = (arrays_ + numbers_ + steps_) * BLOCK;
    const bool packs = columns % LANES;
    // A thread's memory has its extremes, then the values of a block, and then rows of the product.
    const Index noted = ranges ? 2 * LANES * results : 0;
    const Index shared = packs ? packed_size(columns, depth) : 0;
    if (!call.reserve(shared, noted + room + height * columns)) return false;
    auto extremes = [&](Index thread) { return ranges ? (Extremes*)call.own(thread) : nullptr; };
    for (Index thread = 0; ranges && thread < call.threads(); thread++) {
      for (Index at = 0; at < results; at++) extremes(thread)[at] = {};
    }
    Right right = {b_, columns};
    if (packs) right = pack_right(call.shared(), {b_.data, 1, columns}, columns, depth);
    Index work = size * steps_ / 8 + size * depth / LANES;
    call.parallel(ceil_div(size, length), work, [&](Index task, Index thread) {
      float *own = call.own(thread) + noted, *starts[MOST_ARRAYS];
      for (Index at = 0; at < arrays_ - !!depth; at++) starts[at] = array[at] + task * length;
      if (depth) {
        multiply(min(height, rows - task * height), columns, depth, {(float*)a_ + task * height, 1, rows},
                 right, {starts[arrays_ - 1] = own + room, columns});
      }
      if (!run_task(starts, min(length, size - task * length), own, extremes(thread))) {
        __atomic_store_n(&is_bad, true, __ATOMIC_RELAXED);
      }
    });
    for (Index at = 0; ranges && at < results; at++) {
      Extremes all;
      for (Index thread = 0; thread < call.threads(); thread++) {
        all.add(extremes(thread)[at].low, extremes(thread)[at].high);
      }
      ranges[at] = all.range();
    }
    return !is_bad;
  }

 private:
  bool run_task(float* const* array, Index end, float* own, Extremes* extremes) const {
    float* values[MOST_VALUES];
    for (Index at = 0; at < arrays_ + numbers_ + steps_; at++) values[at] = own + at * BLOCK;
    for (Index at = 0; at < numbers_; at++) fill(values[arrays_ + at], number_[at], BLOCK);
    Vec zeros = {};
    for (Index first = 0; first < end; first += BLOCK) {
      Index count = min(BLOCK, end - first);
      for (Index at = 0; at < arrays_; at++) {
        values[at] = count == BLOCK ? array[at] + first : own + at * BLOCK;
        if (count == BLOCK) continue;
        // The last block is filled up with its first value, which cannot change the verdict.
        fill(values[at], array[at][first], BLOCK);
        copy(values[at], array[at] + first, count);
      }
      zeros += run_block(values);
      for (Index at = 0; stores_ && at < results; at++) {
        const float* result = values[result_[at]];
        if (extremes) {
          Extremes found = extremes[at];
          UNROLL for (Index j = 0; j < BLOCK; j += LANES) found.add(load(result + j), load(result + j));
          extremes[at] = found;
        }
        if (result != array[at] + first) copy(array[at] + first, result, count);
      }
    }
    return sum(zeros) == 0;
  }

  // Zeros, or a NaN if a result that is not stored is not finite.
  INLINE Vec run_block(float** values) const {
    Vec block[VECTORS] = {}, zeros[4] = {};
    for (Index at = 0; at < steps_; at++) {
      const Step& step = step_[at];
      for (Index each = at; !is_small_ && each < arrays_; each += steps_) {
        UNROLL for (Index j = 0; j < BLOCK; j += 16) fetch_ahead(j, values[each]);
      }
      if (step.loads) apply(block, values[step.a], [](Vec, Vec y) { return y; });
      compute(step, block, values[step.b]);
      if (step.is_stored) {
        float*& to = values[arrays_ + numbers_ + at];
        if (step.replaces != ANY) to = values[step.replaces];
        float* const place = to;
        UNROLL for (Index v = 0; v < VECTORS; v++) store(place + v * LANES, block[v]);
      }
      if (step.is_result && !stores_) {
        UNROLL for (Index v = 0; v < VECTORS; v++) zeros[v % 4] += block[v] * 0;
      }
    }
    return zeros[0] + zeros[1] + zeros[2] + zeros[3];
  }

  bool stores_, is_small_;
  Index arrays_, numbers_, steps_, result_[MOST_ARRAYS];
  const float* number_;
  // If given, the last array is a.T @ b. A task makes its own rows of that, which stay in the cache.
  Buffer a_ = {}, b_ = {};
  Step step_[MOST_VALUES];
};

}  // namespace

// It gives 0, or NaN if a result is not finite.
KERNEL(update_check) {
  const Equation equation(call, false);
  auto* ranges = (const Range*)call.optional_input(equation.arrays(), 2).data;
  float* verdict = call.output(1);
  if (!call.ok()) return;
  bool is_finite = (ranges && equation.is_surely_finite(ranges)) || equation.run(call);
  *verdict = is_finite ? 0 : __builtin_nanf("");
}

// The results replace the first arrays, in their own memory, unless the last operand is not 0.
KERNEL(update) {
  const Equation equation(call, true);
  float* is_halted = call.input(1);
  for (Index at = 0; at < equation.results; at++) {
    float* result = call.flat(true, equation.size);
    call.require(result == equation.array[at], "An update must be made in place.");
  }
  auto* ranges = (Range*)call.optional_output(equation.results, 2).data;
  if (!call.ok()) return;
  for (Index at = 0; ranges && at < equation.results; at++) ranges[at] = {-INFINITE, INFINITE};
  if (!*is_halted) equation.run(call, ranges);
}
