// (softmax(where(mask, scale * q @ k.T + bias, fill)) * factors) @ v, for each head of each sample.
// Queries, keys and values are [samples, length, heads, size]. The weights are made for a block of
// queries at a time, and made again for the backward pass, so they never leave the cache.
#include "call.h"
#include "tiles.h"

namespace {

constexpr Index BLOCK = 24;
// A score this low gets the weight 0 beside any that is not.
constexpr float HIDING = -1e30f;

struct Attention {
  float scale, fill;
  // Whether a factor of 0 gives 0 even for NaN, the weight of a query with no keys.
  bool selects;
  // Whether one array has the heads of the queries, then of the keys, and then of the values.
  bool is_joined;
  // The last three are [samples, heads, queries, keys], where each of the first three may be 1.
  Buffer q, k, v, mask, bias, factors;
  Index samples, heads, queries, keys, size, value_size, row_step;

  explicit Attention(Call& call) {
    scale = call.number(), fill = call.number(), selects = call.flag();
    is_joined = call.flag(), q = call.input(ANY, ANY, ANY, ANY);
    samples = q.shape[0], queries = q.shape[1], heads = q.shape[2], size = q.shape[3];
    if (is_joined) {
      call.require(heads % 3 == 0, "An attention needs as many heads of queries, keys and values.");
      heads /= 3, k = third(q, 1), v = third(q, 2);
    } else {
      k = call.input(samples, ANY, heads, size), v = call.input(samples, k.shape[1], heads, ANY);
    }
    keys = k.shape[1], value_size = v.shape[3];
    row_step = round_up(keys, 2 * LANES) + LANES;
    auto per_score = [&](XLA_FFI_DataType type) {
      Buffer given = call.next(false, true, 1 << type, ANY, ANY, ANY, keys);
      const Index* n = given.shape;
      call.require(!given.data || ((n[0] == 1 || n[0] == samples) && (n[1] == 1 || n[1] == heads) &&
                                   (n[2] == 1 || n[2] == queries)),
                   "An attention's mask, bias or dropout does not match its scores.");
      return given;
    };
    mask = per_score(XLA_FFI_DataType_PRED);
    bias = per_score(XLA_FFI_DataType_F32), factors = per_score(XLA_FFI_DataType_F32);
  }

  Buffer third(Buffer joined, Index at) const {
    if (joined.data) joined.data = (float*)joined + at * heads * size;
    return joined;
  }

  Index work() const { return samples * heads * queries * keys * (size + value_size) / LANES; }
};

// One head's part of an array. An array that is not given has null rows.
template <class Number>
struct Matrix {
  Number* data;
  Index rows, columns, row_step;

  Number* row(Index at) const { return data + at * row_step; }
  Left from(Index top) const { return {row(top), row_step}; }
  Result into(Index top) const { return {row(top), row_step}; }

  // The rows lie too far apart for the processor's own prefetcher.
  INLINE void prefetch(Index at) const {
    for (Index j = 0; at < rows && j < columns; j += 16) __builtin_prefetch(row(at) + j, 0, 2);
  }
};

struct Head {
  const Attention& a;
  Index sample, number;
  Matrix<float> q, k, v, bias, factors;
  Matrix<uint8_t> mask;

  Head(const Attention& a, Index task)
      : a(a), sample(task / a.heads), number(task % a.heads), q(of(a.q)), k(of(a.k)), v(of(a.v)),
        bias(per_score<float>(a.bias)), factors(per_score<float>(a.factors)),
        mask(per_score<uint8_t>(a.mask)) {}

  Matrix<float> of(const Buffer& array) const {
    Index rows = array.shape[1], heads = array.shape[2], width = array.shape[3];
    return {(float*)array + (sample * rows * heads + number) * width, rows, width, heads * width};
  }

  template <class Number>
  Matrix<Number> per_score(const Buffer& array) const {
    const Index* n = array.shape;
    Index at = (n[0] > 1) * sample * n[1] + (n[1] > 1) * number;
    return {(Number*)array.data + at * n[2] * n[3], n[2], n[3], (n[2] > 1) * n[3]};
  }

  // The keys after these get no weight from a block of queries, as in a causal or a padded batch.
  Index keys_seen(Index top, Index count) const {
    if (!mask.data || !(a.fill <= HIDING) || bias.data) return a.keys;
    Index most = 0;
    for (Index query = mask.row_step ? top + count - 1 : top; query >= top; query--) {
      const uint8_t* shown = mask.row(query);
      Index end = a.keys;
      for (uint64_t eight; end >= 8 && (memcpy(&eight, shown + end - 8, 8), !eight);) end -= 8;
      while (end && !shown[end - 1]) end--;
      most = max(most, end ? end : a.keys);
    }
    return most;
  }

  // Where a mask hides a score, `other` takes its place.
  INLINE Vec masked(Vec value, float other, Index query, Index j) const {
    if (!mask.data) return value;
    return load_widened(mask.row(query) + j, a.keys - j) != 0 ? value : splat(other);
  }

  // A block's weights, in whole vectors. It gives how many keys count. Each step is done for all
  // rows before the next, since within a row it waits for the one before.
  Index weights(float* to, Index top, Index count, Right turned_keys, const Head& next) const {
    const Index seen = keys_seen(top, count), step = a.row_step;
    const float scale = a.scale, fill = a.fill;
    multiply(count, round_up(seen, LANES), a.size, q.from(top), turned_keys, {to, step});
    float numbers[BLOCK];
    for (Index i = 0; i < count; i++) {
      Vec largest = splat(-INFINITE);
      for (Index j = 0; j < seen; j += LANES) {
        Vec score = load(to + i * step + j) * scale;
        if (bias.data) score += load(bias.row(top + i) + j, seen - j);
        score = first_lanes(seen - j) ? masked(score, fill, top + i, j) : splat(-INFINITE);
        largest = score > largest ? score : largest;
        store(to + i * step + j, score);
      }
      numbers[i] = across_lanes(largest, [](Vec a, Vec b) { return a > b ? a : b; });
    }
    for (Index i = 0; i < count; i++) {
      next.q.prefetch(top + i), next.k.prefetch(top + i), next.v.prefetch(top + i);
      Vec total = {}, shift = splat(numbers[i]);
      for (float *at = to + i * step, *end = at + seen; at < end; at += LANES) {
        Vec power = exp(load(at) - shift);
        total += power, store(at, power);
      }
      numbers[i] = 1 / sum(total);
    }
    for (Index i = 0; i < count; i++) {
      Vec share = splat(numbers[i]);
      for (float *at = to + i * step, *end = at + seen; at < end; at += LANES) store(at, load(at) * share);
    }
    return seen;
  }

  void drop(float* block, Index top, Index count, Index seen) const {
    for (Index i = 0; factors.data && i < count; i++, block += a.row_step) {
      for (Index j = 0; j < seen; j += LANES) {
        Vec factor = load(factors.row(top + i) + j, seen - j), product = load(block + j) * factor;
        store(block + j, !a.selects ? product : factor != 0 ? product : Vec{});
      }
    }
  }

  Head next() const { return Head(a, min(sample * a.heads + number + 1, a.samples * a.heads - 1)); }
};

// Hands out a thread's scratch memory.
struct Arena {
  float* next;

  float* take(Index size) { return (next += round_up(size, LANES)) - round_up(size, LANES); }
  Right as_stored(const Matrix<float>& m, Index top, Index rows) {
    return pack_right(take(packed_size(m.columns, rows)), {m.row(top), 1, m.row_step}, m.columns, rows);
  }
  Right transposed(const Matrix<float>& m) {
    return pack_right(take(packed_size(m.rows, m.columns)), {m.data, m.row_step, 1}, m.rows, m.columns);
  }
};

// Enough for one head's matrix, either way round.
Index room_for(Index rows, Index columns) { return round_up(rows, PANEL) * round_up(columns, PANEL); }

}  // namespace

KERNEL(attention) {
  const Attention a(call);
  Buffer results = call.output(a.samples, a.queries, a.heads, a.value_size);
  Index room = room_for(a.keys, a.size) + room_for(a.keys, a.value_size) + BLOCK * a.row_step;
  if (!call.reserve(0, room)) return;
  call.parallel(a.samples * a.heads, a.work(), [&](Index task, Index thread) {
    const Head head(a, task), next = head.next();
    Matrix<float> y = head.of(results);
    Arena arena = {call.own(thread)};
    Right keys = arena.transposed(head.k), values = arena.as_stored(head.v, 0, a.keys);
    float* weights = arena.next;
    for (Index top = 0; top < a.queries; top += BLOCK) {
      Index count = min(BLOCK, a.queries - top), seen = head.weights(weights, top, count, keys, next);
      head.drop(weights, top, count, seen);
      for (Index i = 0; i < count; i++) y.prefetch(top + i);
      multiply(count, a.value_size, seen, {weights, a.row_step}, values, y.into(top));
    }
  });
}

KERNEL(attention_gradient) {
  const Attention a(call);
  Buffer d_results = call.input(a.samples, a.queries, a.heads, a.value_size);
  Buffer d_queries = call.output(a.samples, a.queries, a.q.shape[2], a.size);
  Buffer d_keys = a.is_joined ? a.third(d_queries, 1) : call.output(a.samples, a.keys, a.heads, a.size);
  Buffer d_values =
      a.is_joined ? a.third(d_queries, 2) : call.output(a.samples, a.keys, a.heads, a.value_size);
  Index room = 3 * room_for(a.keys, a.size) + 2 * room_for(a.keys, a.value_size) +
               room_for(BLOCK, a.size) + room_for(BLOCK, a.value_size) + 2 * BLOCK * a.row_step;
  if (!call.reserve(0, room)) return;
  call.parallel(a.samples * a.heads, 3 * a.work(), [&](Index task, Index thread) {
    const Head head(a, task), next = head.next();
    const Matrix<float> d_y = head.of(d_results), next_d_y = next.of(d_results);
    const Matrix<float> d_q = head.of(d_queries), d_k = head.of(d_keys), d_v = head.of(d_values);
    const Index step = a.row_step;
    const float scale = a.scale;
    Arena arena = {call.own(thread)};
    Right turned_keys = arena.transposed(head.k), keys = arena.as_stored(head.k, 0, a.keys);
    Right turned_values = arena.transposed(head.v);
    float *weights = arena.take(BLOCK * step), *d_scores = arena.take(BLOCK * step);
    float *key_sums = arena.take(a.keys * a.size), *value_sums = arena.take(a.keys * a.value_size);
    fill(key_sums, 0, arena.next - key_sums);
    for (Index top = 0; top < a.queries; top += BLOCK) {
      Index count = min(BLOCK, a.queries - top);
      Index seen = head.weights(weights, top, count, turned_keys, next);
      multiply(count, round_up(seen, LANES), a.value_size, d_y.from(top), turned_values, {d_scores, step});
      head.drop(d_scores, top, count, seen);
      for (Index i = 0; i < count; i++) {
        next_d_y.prefetch(top + i), d_q.prefetch(top + i), d_k.prefetch(top + i), d_v.prefetch(top + i);
        float *p = weights + i * step, *d = d_scores + i * step;
        Vec total = {};
        for (Index j = 0; j < seen; j += LANES) total += load(p + j) * load(d + j);
        float mean = sum(total);
        for (Index j = 0; j < seen; j += LANES) {
          store(d + j, head.masked(load(p + j) * scale * (load(d + j) - mean), 0, top + i, j));
        }
      }
      head.drop(weights, top, count, seen);
      Arena rest = arena;
      multiply(count, a.size, seen, {d_scores, step}, keys, d_q.into(top));
      multiply(seen, a.size, count, {d_scores, 1, step}, rest.as_stored(head.q, top, count),
               {key_sums, a.size, true});
      multiply(seen, a.value_size, count, {weights, 1, step}, rest.as_stored(d_y, top, count),
               {value_sums, a.value_size, true});
    }
    for (Index key = 0; key < a.keys; key++) {
      copy(d_k.row(key), key_sums + key * a.size, a.size);
      copy(d_v.row(key), value_sums + key * a.value_size, a.value_size);
    }
  });
}
