// Copying a reader's samples into columns, with no Python but the reader's own.
//
// It uses Python's stable ABI through a table of functions, so it needs none of Python's headers.
#include "call.h"

namespace {

struct Object;

// Py_buffer.
struct View {
  void* data;
  Object* owner;
  Index bytes, item_size;
  int is_read_only, rank;
  const char* format;
  Index *shape, *strides, *suboffsets;
  void* internal;
};
// Flags of a request. The second also asks for the format and the shape.
constexpr int WRITABLE = 0x1, IN_C_ORDER = 0x3C;

#define FUNCTIONS(F)                                      \
  F(void, Py_IncRef, Object*)                             \
  F(void, Py_DecRef, Object*)                             \
  F(Object*, PyIter_Next, Object*)                        \
  F(Object*, PyErr_Occurred, void)                        \
  F(int, PyErr_ExceptionMatches, Object*)                 \
  F(void, PyErr_Clear, void)                              \
  F(Index, PyDict_Size, Object*)                          \
  F(int, PyDict_Contains, Object*, Object*)               \
  F(Object*, PyDict_GetItemWithError, Object*, Object*)   \
  F(Index, PyTuple_Size, Object*)                         \
  F(Object*, PyTuple_GetItem, Object*, Index)             \
  F(Index, PyList_Size, Object*)                          \
  F(Object*, PyList_GetItem, Object*, Index)              \
  F(int, PyList_Append, Object*, Object*)                 \
  F(long long, PyLong_AsLongLongAndOverflow, Object*, int*) \
  F(Index, PyByteArray_Size, Object*)                     \
  F(int, PyByteArray_Resize, Object*, Index)              \
  F(char*, PyByteArray_AsString, Object*)                 \
  F(int, PyObject_GetBuffer, Object*, View*, int)         \
  F(void, PyBuffer_Release, View*)                        \
  F(Object*, PyObject_CallFunctionObjArgs, Object*, ...)

// These three are laid out as in samples.py.
struct Python {
#define POINTER(result, name, ...) result (*name)(__VA_ARGS__);
  FUNCTIONS(POINTER)
  Object *integer, *numpy_integer, *list, *array;
  Index type_offset;
};

enum Form : Index { OBJECTS, INTEGERS, IDS, ARRAYS };

struct Column {
  Form form;
  Index size;
  Object *key, *take, *values, *lengths;
};

struct Samples {
  Object *by_key, *in_order, *unusual_keys, *refusal;
  Index usual_length, width;
  const Column* columns;
};

// Each `add` is false if the value is not plain, or if it has raised.
struct Gatherer {
  const Python& py;
  const Samples& samples;

  Object* type(Object* it) const { return *(Object**)((char*)it + py.type_offset); }

  // Negative if it is none that fits.
  Index whole_number(Object* it) const {
    int overflows;
    bool is_plain = type(it) == py.integer || type(it) == py.numpy_integer;
    return is_plain ? py.PyLong_AsLongLongAndOverflow(it, &overflows) : -1;
  }

  template <class Number>
  Number* grown(Object* bytes, Index count) const {
    Index before = py.PyByteArray_Size(bytes);
    if (py.PyByteArray_Resize(bytes, before + count * sizeof(Number))) return nullptr;
    return (Number*)(py.PyByteArray_AsString(bytes) + before);
  }

  bool add_integer(Object* bytes, Index number, Index limit) const {
    int32_t* to = number >= 0 && number < min(limit, INT32_MAX) ? grown<int32_t>(bytes, 1) : nullptr;
    if (to) *to = number;
    return to;
  }

  bool add_list(const Column& column, Object* list) const {
    Index count = py.PyList_Size(list), before = py.PyByteArray_Size(column.values);
    Index* to = grown<Index>(column.values, count);
    if (!to) return false;
    for (Index at = 0; at < count; at++) {
      if ((to[at] = whole_number(py.PyList_GetItem(list, at))) >= 0) continue;
      py.PyByteArray_Resize(column.values, before);
      return false;
    }
    return add_integer(column.lengths, count, INT32_MAX);
  }

  bool add_ids(const Column& column, const View& from) const {
    char* to = grown<char>(column.values, from.bytes);
    if (to) memcpy(to, from.data, from.bytes);
    return to && add_integer(column.lengths, from.bytes / sizeof(Index), INT32_MAX);
  }

  static bool is_a_row(const View& from, const View& to, bool may_be_flat) {
    bool has_shape = from.rank == to.rank - 1;
    for (int at = 0; has_shape && at < from.rank; at++) has_shape = from.shape[at] == to.shape[at + 1];
    return (has_shape || (may_be_flat && from.rank == 1)) && !strcmp(from.format, to.format);
  }

  bool add_row(const Column& column, const View& from, Index row, bool is_taken) const {
    View to;
    if (py.PyObject_GetBuffer(column.values, &to, WRITABLE | IN_C_ORDER)) return false;
    bool fits = to.rank && row < to.shape[0] && from.bytes * to.shape[0] == to.bytes &&
                (is_taken || is_a_row(from, to, column.size));
    if (fits) memcpy((char*)to.data + row * from.bytes, from.data, from.bytes);
    py.PyBuffer_Release(&to);
    return fits;
  }

  // From an array, or from the bytes that `take` gave.
  bool add_buffer(const Column& column, Object* value, Index row, bool is_taken) const {
    View from;
    if (py.PyObject_GetBuffer(value, &from, IN_C_ORDER)) return py.PyErr_Clear(), false;
    bool fits = column.form == IDS ? add_ids(column, from) : add_row(column, from, row, is_taken);
    py.PyBuffer_Release(&from);
    return fits;
  }

  bool add_as_it_is(const Column& column, Object* value, Index row) const {
    if (column.form == INTEGERS) return add_integer(column.values, whole_number(value), column.size);
    if (column.form == IDS) return type(value) == py.list && add_list(column, value);
    return column.form == ARRAYS && type(value) == py.array && add_buffer(column, value, row, false);
  }

  bool add(const Column& column, Object* value, Index row) const {
    if (add_as_it_is(column, value, row)) return true;
    if (py.PyErr_Occurred()) return false;
    py.Py_IncRef(value);
    Object* taken = py.PyObject_CallFunctionObjArgs(column.take, value, (Object*)nullptr);
    py.Py_DecRef(value);
    if (!taken) return false;
    bool is_added = column.form == OBJECTS    ? !py.PyList_Append(column.values, taken)
                    : column.form == INTEGERS ? add_as_it_is(column, taken, row)
                                              : add_buffer(column, taken, row, true);
    py.Py_DecRef(taken);
    return is_added;
  }

  bool is_usual(Object* dict) const {
    if (py.PyDict_Size(dict) == samples.usual_length) return true;
    for (Index at = 0; at < py.PyTuple_Size(samples.unusual_keys); at++) {
      if (py.PyDict_Contains(dict, py.PyTuple_GetItem(samples.unusual_keys, at))) return false;
    }
    return true;
  }

  bool add_sample(Object* sample, Index row) const {
    bool by_key = type(sample) == samples.by_key && is_usual(sample);
    if (!by_key && (type(sample) != samples.in_order || py.PyTuple_Size(sample) != samples.width)) {
      return false;
    }
    for (Index at = 0; at < samples.width; at++) {
      const Column& column = samples.columns[at];
      Object* value = by_key ? py.PyDict_GetItemWithError(sample, column.key)
                             : py.PyTuple_GetItem(sample, at);
      if (!value || !add(column, value, row)) return false;
    }
    return true;
  }
};

}  // namespace

#define NAME(result, name, ...) #name " "
EXPORTED const char* oarlock_python_functions() { return FUNCTIONS(NAME); }

// How many of the iterator's samples were added. The first that is not goes into the list `left`.
EXPORTED Index oarlock_gather(const Python* py, const Samples* samples, Object* iterator,
                              Object* left) {
  for (Index row = 0;; row++) {
    Object* sample = py->PyIter_Next(iterator);
    if (!sample) return row;
    bool is_added = Gatherer{*py, *samples}.add_sample(sample, row);
    if (!is_added && (!py->PyErr_Occurred() || py->PyErr_ExceptionMatches(samples->refusal))) {
      py->PyErr_Clear(), py->PyList_Append(left, sample);
    }
    py->Py_DecRef(sample);
    if (!is_added) return row;
  }
}
