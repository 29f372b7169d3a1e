// An LSTM or a GRU along whole sequences. Each thread walks some of them from start to end, so the
// threads never wait for each other, and no sum depends on how they are shared out.
#include <stdlib.h>

#include "product.h"

namespace {

// The parts of a row are those of kernels/recurrent.py.
enum Equations { LSTM, GRU_RESET_BEFORE, GRU_RESET_AFTER };

// Near 0 the usual form would cancel its leading digits.
INLINE Vec hyperbolic_tangent(Vec x) {
  Vec s = x * x, series = s * (62.0f / 2835) - 17.0f / 315;
  series = ((series * s + 2.0f / 15) * s - 1.0f / 3) * s * x + x;
  return s < 0.0625f ? series : 1 - 2 / (1 + exp(x + x));
}

// Step t takes the row `first + t * stride`.
struct Sequence {
  int32_t length, number;
  Index first;
};

// One vector's worth of the units of a step.
struct Units {
  Index at, count, size;

  INLINE Vec operator()(const float* row, Index part = 0) const {
    return load(row + part * size + at, count);
  }
  INLINE void put(float* row, Index part, Vec v) const { store(row + part * size + at, v, count); }
};

// What the forward and the backward pass have in common.
struct Walk {
  Call& call;
  Equations cell;
  bool is_reversed, is_by_time;
  // `inputs` is 0 unless the kernel projects its input. A row of the gates is always 4 * size.
  Index count, rows, size, width, inputs, stride, groups, group_size;
  const float *x, *w, *small, *first_h, *first_c, *projection, *bias;
  const int32_t* lengths;
  Sequence* sequences;
  // The recurrent matrix for the first product of a step, and for the second if there is one.
  Right matrix, second_matrix;

  Walk(Call& call, bool is_backward) : call(call) {
    cell = Equations(call.setting(LSTM, GRU_RESET_AFTER));
    is_reversed = call.flag(), is_by_time = call.flag(), count = call.setting(1);
    size = call.setting(1), width = (cell == LSTM ? 4 : 3) * size;
    inputs = call.setting(0), rows = call.setting(1);
    // The backward pass has no use for an input that was projected elsewhere.
    x = is_backward && !inputs ? call.optional_input(0) : call.input(rows, inputs ? inputs : width);
    w = call.input(size, width), small = call.optional_input(cell == LSTM ? 3 * size : size);
    first_h = call.optional_input(count, size), first_c = call.optional_input(count, size);
    lengths = (int32_t*)call.next(false, is_by_time, 1 << XLA_FFI_DataType_S32, count).data;
    projection = inputs ? call.input(inputs, width) : call.optional_input(0);
    bias = call.optional_input(inputs ? width : 0);
    call.require(!is_by_time || rows % count == 0, "The rows of a recurrence are not whole steps.");
    stride = (is_by_time ? count : 1) * (is_reversed ? -1 : 1);
    // A group's sums should stay in the cache beside the matrix.
    groups = min(ceil_div(count, 4), round_up(ceil_div(count, 64), call.threads()));
    group_size = ceil_div(count, groups);
  }

  Index first_width() const { return cell == GRU_RESET_BEFORE ? 2 * size : width; }

  // The rows up to the last that a sequence has, but at least one.
  Index used_rows() const {
    Index used = is_by_time ? rows : 0;
    for (Index at = 0; !is_by_time && at < count; at++) used += max(lengths[at], 0);
    return clamp(used, 1, rows);
  }

  // Reserves the memory, sorts the sequences, and packs the matrix or its transpose.
  bool prepare(bool is_transposed, Index own_width) {
    Index first = first_width(), second = width - first;
    Index room = is_transposed ? packed_size(size, first) : packed_size(first, size);
    Index all = room + packed_size(size, second);
    if (!call.reserve(all + count * sizeof(Sequence) / 4, group_size * own_width)) return false;
    float* memory = call.shared();
    if (is_transposed) {
      matrix = pack_right(memory, {w, width, 1}, size, first);
      if (second) second_matrix = pack_right(memory + room, {w + first, width, 1}, size, size);
    } else {
      matrix = pack_right(memory, {w, 1, width}, first, size);
      if (second) second_matrix = pack_right(memory + room, {w + first, 1, width}, size, size);
    }
    sequences = (Sequence*)(memory + all);
    for (Index number = 0, taken = 0; number < count; number++) {
      Index most = is_by_time ? rows / count : rows - taken, start = is_by_time ? number : taken;
      Index length = lengths ? clamp(lengths[number], 0, most) : most;
      start -= is_reversed ? (length - 1) * stride : 0;
      sequences[number] = {int32_t(length), int32_t(number), start};
      taken += length;
    }
    qsort(sequences, count, sizeof(Sequence), [](const void* a, const void* b) {
      return ((const Sequence*)b)->length - ((const Sequence*)a)->length;
    });
    return true;
  }

  // The groups take the sequences in turn, the longest first.
  const Sequence& member(Index group, Index at) const { return sequences[group + at * groups]; }

  Index running(Index group, Index step) const {
    Index found = 0;
    while (group + found * groups < count && member(group, found).length > step) found++;
    return found;
  }

  // `body(at, row, units)` for the first so many of a group, a vector at a time.
  template <class Body>
  INLINE void for_each(Index group, Index step, Index members, Body body) const {
    for (Index at = 0; at < members; at++) {
      Index row = member(group, at).first + step * stride, unit = 0;
      for (; unit + LANES <= size; unit += LANES) body(at, row, Units{unit, LANES, size});
      if (unit < size) body(at, row, Units{unit, size - unit, size});
    }
  }

  // The state that a step starts from.
  INLINE Vec before(const float* states, const float* firsts, Index group, Index step, Index at,
                    Index row, Units units) const {
    if (step) return units(states + (row - stride) * size);
    return firsts ? units(firsts + member(group, at).number * size) : Vec{};
  }

  // Zeroes the rows that no sequence has.
  void clear_padding(float* array, Index row_size) const {
    if (!array) return;
    Index taken = 0;
    for (const Sequence* each = sequences; each < sequences + count; each++) {
      taken += each->length;
      for (Index step = each->length; is_by_time && step < rows / count; step++) {
        fill(array + (step * count + each->number) * row_size, 0, row_size);
      }
    }
    if (is_by_time) return;
    constexpr Index STEP = 16384;
    Index size = (rows - taken) * row_size;
    call.parallel(ceil_div(size, STEP), size, [&](Index task, Index) {
      fill(array + taken * row_size + task * STEP, 0, min(STEP, size - task * STEP));
    });
  }

  template <class Body>
  void in_groups(Body body) {
    call.parallel(groups, rows * size * ceil_div(width, LANES), body);
  }
};

struct Forward {
  const Walk& walk;
  float *h, *c, *gates;

  void along(Index group, float* own) const {
    const Index size = walk.size, width = walk.width;
    const float* small = walk.small;
    // An input that is projected here lies where its gates will.
    const float* x = walk.inputs ? gates : walk.x;
    const Index x_step = walk.inputs ? 4 * size : width;
    float *state = own, *sums = own + walk.group_size * size;
    Index members = walk.running(group, 0);
    walk.for_each(group, 0, members, [&](Index at, Index row, Units u) {
      u.put(state, at, walk.before(h, walk.first_h, group, 0, at, row, u));
    });
    for (Index step = 0; members; members = walk.running(group, ++step)) {
      auto each = [&](auto body) INLINED { walk.for_each(group, step, members, body); };
      multiply(members, walk.first_width(), size, {state, size}, walk.matrix, {sums, width});
      if (walk.cell == LSTM) {
        each([&](Index at, Index row, Units u) INLINED {
          const float *given = x + row * x_step, *mixed = sums + at * width;
          auto part = [&](Index n) INLINED { return u(given, n) + u(mixed, n); };
          Vec old = walk.before(c, walk.first_c, group, step, at, row, u);
          Vec a = hyperbolic_tangent(part(0)), i = part(1), f = part(2), o = part(3);
          if (small) i += u(small, 0) * old, f += u(small, 1) * old;
          i = sigmoid(i), f = sigmoid(f);
          Vec memory = a * i + old * f;
          o = sigmoid(small ? o + u(small, 2) * memory : o);
          Vec output = o * hyperbolic_tangent(memory);
          float* kept = gates + row * 4 * size;
          u.put(kept, 0, a), u.put(kept, 1, i), u.put(kept, 2, f), u.put(kept, 3, o);
          u.put(c, row, memory), u.put(h, row, output), u.put(state, at, output);
        });
        continue;
      }
      bool is_before = walk.cell == GRU_RESET_BEFORE;
      each([&](Index at, Index row, Units u) INLINED {
        float *mixed = sums + at * width, *kept = gates + row * 4 * size;
        Vec update = sigmoid(u(x + row * x_step, 0) + u(mixed, 0));
        Vec reset = sigmoid(u(x + row * x_step, 1) + u(mixed, 1));
        u.put(kept, 0, update), u.put(kept, 1, reset);
        if (is_before) u.put(mixed, 0, reset * u(state, at));
      });
      if (is_before) {
        multiply(members, size, size, {sums, width}, walk.second_matrix, {sums + 2 * size, width});
      }
      each([&](Index at, Index row, Units u) INLINED {
        float *mixed = sums + at * width, *kept = gates + row * 4 * size;
        Vec product = small ? u(mixed, 2) + u(small) : u(mixed, 2);
        Vec a = hyperbolic_tangent(u(x + row * x_step, 2) +
                                   (is_before ? product : u(kept, 1) * product));
        Vec update = u(kept, 0), old = u(state, at);
        Vec output = is_before ? old + update * (a - old) : a + update * (old - a);
        u.put(kept, 2, a), u.put(kept, 3, is_before ? u(mixed, 0) : product);
        u.put(h, row, output), u.put(state, at, output);
      });
    }
  }
};

struct Backward {
  const Walk& walk;
  const float *h, *c, *d_h, *d_c;
  // The gates are overwritten with the gradients of their sums. A GRU that resets after the product
  // has that product's gradient in the fourth part.
  float* gates;
  // What each row's sums are linear in: the state before it, and any input and a 1 for the bias.
  float* factors;
  float *c_before, *d_first_h, *d_first_c;

  Index factor_count() const { return walk.size + (walk.inputs ? walk.inputs + 1 : 0); }

  void along(Index group, float* own) const {
    const Index size = walk.size, width = walk.width, most = walk.group_size;
    const float* small = walk.small;
    // The gradients of the state after the step, and of the step's sums.
    float *later_h = own, *later_c = own + most * size, *d_sums = own + 2 * most * size;
    fill(own, 0, 2 * most * size);
    for (Index step = walk.member(group, 0).length - 1; step >= 0; step--) {
      Index members = walk.running(group, step);
      auto each = [&](auto body) INLINED { walk.for_each(group, step, members, body); };
      auto give = [&](Index at, Index row, Units u, Index part, Vec d) INLINED {
        u.put(gates + row * 4 * size, part, d), u.put(d_sums + at * width, part, d);
      };
      auto h_before = [&](Index row) INLINED { return factors + row * factor_count(); };
      for (Index at = 0; walk.inputs && at < members; at++) {
        Index row = walk.member(group, at).first + step * walk.stride;
        copy(h_before(row) + size, walk.x + row * walk.inputs, walk.inputs);
        h_before(row)[size + walk.inputs] = 1;
      }
      if (walk.cell == LSTM) {
        each([&](Index at, Index row, Units u) INLINED {
          const float* kept = gates + row * 4 * size;
          Vec a = u(kept, 0), i = u(kept, 1), f = u(kept, 2), o = u(kept, 3);
          Vec old = walk.before(c, walk.first_c, group, step, at, row, u);
          Vec shown = hyperbolic_tangent(u(c, row)), d_output = u(later_h, at) + u(d_h, row);
          Vec d_o = d_output * shown * o * (1 - o);
          Vec d_memory = u(later_c, at) + u(d_c, row) + d_output * o * (1 - shown * shown);
          if (small) d_memory += d_o * u(small, 2);
          Vec d_i = d_memory * a * i * (1 - i), d_f = d_memory * old * f * (1 - f);
          Vec d_old = d_memory * f;
          if (small) d_old += d_i * u(small, 0) + d_f * u(small, 1);
          give(at, row, u, 0, d_memory * i * (1 - a * a)), give(at, row, u, 1, d_i);
          give(at, row, u, 2, d_f), give(at, row, u, 3, d_o);
          u.put(later_c, at, d_old);
          u.put(h_before(row), 0, walk.before(h, walk.first_h, group, step, at, row, u));
          if (c_before) u.put(c_before, row, old);
        });
        multiply(members, size, width, {d_sums, width}, walk.matrix, {later_h, size});
        continue;
      }
      bool is_before = walk.cell == GRU_RESET_BEFORE;
      each([&](Index at, Index row, Units u) INLINED {
        const float* kept = gates + row * 4 * size;
        Vec update = u(kept, 0), reset = u(kept, 1), a = u(kept, 2);
        Vec old = walk.before(h, walk.first_h, group, step, at, row, u);
        Vec d_output = u(later_h, at) + u(d_h, row);
        Vec d_a = d_output * (is_before ? update : 1 - update) * (1 - a * a);
        give(at, row, u, 0, d_output * (is_before ? a - old : old - a) * update * (1 - update));
        give(at, row, u, 2, d_a);
        u.put(later_h, at, d_output * (is_before ? 1 - update : update));
        u.put(h_before(row), 0, old);
        if (is_before) return;
        give(at, row, u, 1, d_a * u(kept, 3) * reset * (1 - reset));
        u.put(d_sums + at * width, 2, d_a * reset), u.put(gates + row * 4 * size, 3, d_a * reset);
      });
      if (is_before) {
        float* d_reset_state = later_c;
        multiply(members, size, size, {d_sums + 2 * size, width}, walk.second_matrix,
                 {d_reset_state, size});
        each([&](Index at, Index row, Units u) INLINED {
          Vec reset = u(gates + row * 4 * size, 1), d = u(d_reset_state, at);
          give(at, row, u, 1, d * u(h_before(row)) * reset * (1 - reset));
          u.put(later_h, at, u(later_h, at) + d * reset);
        });
      }
      multiply(members, size, walk.first_width(), {d_sums, width}, walk.matrix,
               {later_h, size, true});
    }
    for (Index at = 0; at < walk.running(group, -1); at++) {
      Index to = walk.member(group, at).number * size;
      if (d_first_h) copy(d_first_h + to, later_h + at * size, size);
      if (d_first_c) copy(d_first_c + to, later_c + at * size, size);
    }
  }
};

}  // namespace

KERNEL(recurrence) {
  Walk walk(call, false);
  Index rows = walk.rows, size = walk.size, width = walk.width, inputs = walk.inputs;
  float* h = call.output(rows, size);
  float* c = walk.cell == LSTM ? call.output(rows, size) : (float*)nullptr;
  const Forward forward = {walk, h, c, call.output(rows, 4 * size)};
  if (!call.ok()) return;
  if (inputs) {
    product(call, walk.used_rows(), width, inputs, {walk.x, inputs, 1}, {walk.projection, 1, width},
            {forward.gates, 4 * size, false, walk.bias});
  }
  if (!walk.prepare(false, size + width)) return;
  walk.in_groups([&](Index group, Index thread) { forward.along(group, call.own(thread)); });
  walk.clear_padding(h, size), walk.clear_padding(c, size);
  walk.clear_padding(forward.gates, 4 * size);
}

// The gates' padding is zero already.
KERNEL(recurrence_backward) {
  Buffer gates = call.input(ANY, ANY);
  Walk walk(call, true);
  Index rows = walk.rows, size = walk.size, width = walk.width, inputs = walk.inputs;
  call.require(gates.shape[0] == rows && gates.shape[1] == 4 * size,
               "A recurrence got gates of the wrong shape.");
  Backward it = {walk};
  it.h = call.input(rows, size);
  if (walk.cell == LSTM) it.c = call.input(rows, size);
  it.d_h = call.input(rows, size);
  if (walk.cell == LSTM) it.d_c = call.input(rows, size);
  Index factors = it.factor_count();
  it.gates = call.output(rows, 4 * size), it.factors = call.output(rows, factors);
  float *d_weights = call.output(factors, width), *d_x = call.optional_output(rows, inputs);
  it.c_before = call.optional_output(rows, size);
  it.d_first_h = call.optional_output(walk.count, size);
  it.d_first_c = call.optional_output(walk.count, size);
  if (!call.ok() || !walk.prepare(true, 2 * size + width)) return;
  if (it.gates != gates.data) copy(it.gates, gates, gates.size());
  walk.in_groups([&](Index group, Index thread) { it.along(group, call.own(thread)); });
  walk.clear_padding(it.factors, factors), walk.clear_padding(it.c_before, size);
  walk.clear_padding(d_x, inputs);

  // The weights get their gradients from all the steps at once.
  Index used = walk.used_rows(), shared = walk.cell == LSTM ? width : 2 * size;
  Stored left = {it.factors, 1, factors}, d = {it.gates, 1, 4 * size};
  if (d_x) {
    product(call, used, inputs, width, {it.gates, 4 * size, 1}, {walk.projection, width, 1},
            {d_x, inputs});
  }
  product(call, factors, shared, used, left, d, {d_weights, width});
  if (walk.cell == LSTM) return;
  Stored candidate = d.from(shared, 0), fourth = d.from(width, 0);
  bool is_after = walk.cell == GRU_RESET_AFTER;
  product(call, size, size, used, is_after ? left : fourth, is_after ? fourth : candidate,
          {d_weights + shared, width});
  if (inputs) {
    product(call, inputs + 1, size, used, left.from(size, 0), candidate,
            {d_weights + size * width + shared, width});
  }
}
