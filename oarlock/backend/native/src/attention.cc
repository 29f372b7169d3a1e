// (softmax(where(mask, scale * q @ k.T + bias, fill)) * factors) @ v, for each head of each sample.
// Queries, keys and values are [samples, length, heads, size]. The weights are made for a block of
// queries at a time, and made again for the backward pass, so they never leave the cache.
#include "call.h"
#include "tiles.h"

namespace {

constexpr Index BLOCK = 24;
// A score this low gets the weight 0 beside any that is not.
constexpr float HIDING = -1e30f;

// [samples, heads, queries, keys], where each of the first three may be 1.
struct PerScore {
  Buffer buffer;

  template <class Number>
  const Number* row(Index sample, Index head, Index query) const {
    const Index* n = buffer.shape;
    if (!buffer.data) return nullptr;
    Index at = ((n[0] > 1 ? sample : 0) * n[1] + (n[1] > 1 ? head : 0)) * n[2] + (n[2] > 1 ? query : 0);
    return (const Number*)buffer.data + at * n[3];
  }
};

struct Attention {
  float scale, fill;
  Buffer q, k, v;
  Index samples, heads, queries, keys, size, value_size, row_step;
  PerScore mask, bias, factors;

  explicit Attention(Call& call) {
    scale = call.number(), fill = call.number();
    q = call.input(ANY, ANY, ANY, ANY);
    samples = q.shape[0], queries = q.shape[1], heads = q.shape[2], size = q.shape[3];
    k = call.input(samples, ANY, heads, size), keys = k.shape[1];
    v = call.input(samples, keys, heads, ANY), value_size = v.shape[3];
    row_step = round_up(keys, 2 * LANES) + LANES;
    auto per_score = [&](XLA_FFI_DataType type) {
      Buffer given = call.next(false, true, 1 << type, ANY, ANY, ANY, keys);
      const Index* n = given.shape;
      call.require(!given.data || ((n[0] == 1 || n[0] == samples) && (n[1] == 1 || n[1] == heads) &&
                                   (n[2] == 1 || n[2] == queries)),
                   "An attention's mask, bias or dropout does not match its scores.");
      return PerScore{given};
    };
    mask = per_score(XLA_FFI_DataType_PRED);
    bias = per_score(XLA_FFI_DataType_F32), factors = per_score(XLA_FFI_DataType_F32);
  }

  Index work() const { return samples * heads * queries * keys * (size + value_size) / LANES; }

  // One head's matrix in an array of that layout.
  Left head(const Buffer& array, Index task, Index top = 0) const {
    Index row = task / heads * array.shape[1] + top, width = array.shape[3];
    return {(float*)array + (row * heads + task % heads) * width, heads * width};
  }

  // The keys after these get no weight from a block of queries, as in a causal or a padded batch.
  Index keys_seen(Index task, Index top, Index count) const {
    if (!mask.buffer.data || !(fill <= HIDING) || bias.buffer.data) return keys;
    Index most = 0;
    for (Index query = top + count - 1; query >= top; query--) {
      const uint8_t* shown = mask.row<uint8_t>(task / heads, task % heads, query);
      Index end = keys;
      for (uint64_t eight; end >= 8 && (memcpy(&eight, shown + end - 8, 8), !eight);) end -= 8;
      while (end && !shown[end - 1]) end--;
      most = max(most, end ? end : keys);
    }
    return most;
  }

  // Turns one query's products into its weights, in whole vectors.
  INLINE void softmax(float* row, Index task, Index query, Index seen) const {
    const uint8_t* shown = mask.row<uint8_t>(task / heads, task % heads, query);
    const float* added = bias.row<float>(task / heads, task % heads, query);
    Vec largest = splat(-INFINITE), total = {};
    for (Index j = 0; j < seen; j += LANES) {
      Vec score = load(row + j) * scale;
      if (added) score += load(added + j, keys - j);
      if (shown) score = load_widened(shown + j, keys - j) != 0 ? score : splat(fill);
      score = first_lanes(seen - j) ? score : splat(-INFINITE);
      largest = score > largest ? score : largest;
      store(row + j, score);
    }
    float shift = across_lanes(largest, [](Vec a, Vec b) { return a > b ? a : b; });
    for (Index j = 0; j < seen; j += LANES) {
      Vec power = exp(load(row + j) - shift);
      total += power, store(row + j, power);
    }
    float share = 1 / sum(total);
    for (Index j = 0; j < seen; j += LANES) store(row + j, load(row + j) * share);
  }

  // Gives how many keys count.
  Index weights(float* to, Index task, Index top, Index count, Right turned_keys) const {
    Index seen = keys_seen(task, top, count);
    multiply(count, round_up(seen, LANES), size, head(q, task, top), turned_keys, {to, row_step});
    for (Index i = 0; i < count; i++) softmax(to + i * row_step, task, top + i, seen);
    return seen;
  }

  INLINE void drop(float* row, Index task, Index query, Index seen) const {
    const float* kept = factors.row<float>(task / heads, task % heads, query);
    for (Index j = 0; kept && j < seen; j += LANES) {
      store(row + j, load(row + j) * load(kept + j, keys - j));
    }
  }
};

// Hands out a thread's scratch memory.
struct Arena {
  float* next;

  float* take(Index size) { return (next += round_up(size, LANES)) - round_up(size, LANES); }
  Right as_stored(Left matrix, Index rows, Index columns) {
    return pack_right(take(packed_size(columns, rows)), {matrix.data, 1, matrix.row_step}, columns, rows);
  }
  Right transposed(Left matrix, Index rows, Index columns) {
    return pack_right(take(packed_size(rows, columns)), {matrix.data, matrix.row_step, 1}, rows, columns);
  }
};

// Enough for one head's matrix, either way round.
Index room_for(Index rows, Index columns) { return round_up(rows, PANEL) * round_up(columns, PANEL); }

Result into(Left matrix, bool adds = false) { return {(float*)matrix.data, matrix.row_step, adds}; }

}  // namespace

KERNEL(attention) {
  const Attention a(call);
  Buffer y = call.output(a.samples, a.queries, a.heads, a.value_size);
  Index room = room_for(a.keys, a.size) + room_for(a.keys, a.value_size) + BLOCK * a.row_step;
  if (!call.reserve(0, room)) return;
  call.parallel(a.samples * a.heads, a.work(), [&](Index task, Index thread) {
    Arena arena = {call.own(thread)};
    Right keys = arena.transposed(a.head(a.k, task), a.keys, a.size);
    Right values = arena.as_stored(a.head(a.v, task), a.keys, a.value_size);
    float* weights = arena.next;
    for (Index top = 0; top < a.queries; top += BLOCK) {
      Index count = min(BLOCK, a.queries - top), seen = a.weights(weights, task, top, count, keys);
      for (Index i = 0; i < count; i++) a.drop(weights + i * a.row_step, task, top + i, seen);
      multiply(count, a.value_size, seen, {weights, a.row_step}, values, into(a.head(y, task, top)));
    }
  });
}

KERNEL(attention_gradient) {
  const Attention a(call);
  Buffer d_y = call.input(a.samples, a.queries, a.heads, a.value_size);
  Buffer d_q = call.output(a.samples, a.queries, a.heads, a.size);
  Buffer d_k = call.output(a.samples, a.keys, a.heads, a.size);
  Buffer d_v = call.output(a.samples, a.keys, a.heads, a.value_size);
  Index room = 3 * room_for(a.keys, a.size) + 2 * room_for(a.keys, a.value_size) +
               room_for(BLOCK, a.size) + room_for(BLOCK, a.value_size) + 2 * BLOCK * a.row_step;
  if (!call.reserve(0, room)) return;
  call.parallel(a.samples * a.heads, 3 * a.work(), [&](Index task, Index thread) {
    Arena arena = {call.own(thread)};
    Right turned_keys = arena.transposed(a.head(a.k, task), a.keys, a.size);
    Right keys = arena.as_stored(a.head(a.k, task), a.keys, a.size);
    Right turned_values = arena.transposed(a.head(a.v, task), a.keys, a.value_size);
    float *weights = arena.take(BLOCK * a.row_step), *d_scores = arena.take(BLOCK * a.row_step);
    float *d_keys = arena.take(a.keys * a.size), *d_values = arena.take(a.keys * a.value_size);
    fill(d_keys, 0, arena.next - d_keys);
    for (Index top = 0; top < a.queries; top += BLOCK) {
      Index count = min(BLOCK, a.queries - top), seen = a.weights(weights, task, top, count, turned_keys);
      Arena rest = arena;
      Right queries = rest.as_stored(a.head(a.q, task, top), count, a.size);
      Right d_results = rest.as_stored(a.head(d_y, task, top), count, a.value_size);
      multiply(count, round_up(seen, LANES), a.value_size, a.head(d_y, task, top), turned_values,
               {d_scores, a.row_step});
      for (Index i = 0; i < count; i++) {
        float *p = weights + i * a.row_step, *d = d_scores + i * a.row_step;
        const uint8_t* shown = a.mask.row<uint8_t>(task / a.heads, task % a.heads, top + i);
        a.drop(d, task, top + i, seen);
        Vec total = {};
        for (Index j = 0; j < seen; j += LANES) total += load(p + j) * load(d + j);
        float mean = sum(total);
        for (Index j = 0; j < seen; j += LANES) {
          Vec v = load(p + j) * (load(d + j) - mean) * a.scale;
          store(d + j, shown ? (load_widened(shown + j, a.keys - j) != 0 ? v : Vec{}) : v);
        }
        a.drop(p, task, top + i, seen);
      }
      multiply(count, a.size, seen, {d_scores, a.row_step}, keys, into(a.head(d_q, task, top)));
      multiply(seen, a.size, count, {d_scores, 1, a.row_step}, queries, {d_keys, a.size, true});
      multiply(seen, a.value_size, count, {weights, 1, a.row_step}, d_results,
               {d_values, a.value_size, true});
    }
    for (Index key = 0; key < a.keys; key++) {
      copy(into(a.head(d_k, task, key)).data, d_keys + key * a.size, a.size);
      copy(into(a.head(d_v, task, key)).data, d_values + key * a.value_size, a.value_size);
    }
  });
}
