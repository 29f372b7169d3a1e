// One call of a kernel by XLA: its checked buffers, its settings, its threads and its scratch memory.
#pragma once

#include "vector.h"
#include "xla/ffi/api/c_api.h"

constexpr Index MOST_THREADS = 64;
// In an expected shape, an axis of any length.
constexpr Index ANY = -1;

struct Buffer {
  void* data;
  Index shape[4];
  XLA_FFI_DataType type;

  operator float*() const { return (float*)data; }
  Index size() const { return shape[0] * shape[1] * shape[2] * shape[3]; }
};

struct Team;

// A lookup that fails gives an empty buffer or 0, and the call then ends in an error. So a kernel
// looks everything up, and touches no memory unless `ok()` or `reserve()` is true.
class Call {
 public:
  static XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, void (*kernel)(Call&));

  // The next operand or result, which has this shape and is float32.
  template <class... Lengths>
  Buffer input(Lengths... shape) {
    return next(false, false, 1 << XLA_FFI_DataType_F32, shape...);
  }
  template <class... Lengths>
  Buffer output(Lengths... shape) {
    return next(true, false, 1 << XLA_FFI_DataType_F32, shape...);
  }
  // The same, or else a buffer of the shape [0], whose data is null.
  template <class... Lengths>
  Buffer optional_input(Lengths... shape) {
    return next(false, true, 1 << XLA_FFI_DataType_F32, shape...);
  }
  template <class... Lengths>
  Buffer optional_output(Lengths... shape) {
    return next(true, true, 1 << XLA_FFI_DataType_F32, shape...);
  }
  // The same, of any shape with so many values, as one axis. XLA would copy an array to reshape it,
  // if it is then changed in place.
  Buffer flat(bool is_output, Index size) {
    return checked(is_output, false, 1 << XLA_FFI_DataType_F32, &size, ANY);
  }
  // `types` has a bit for each type that will do.
  template <class... Lengths>
  Buffer next(bool is_output, bool is_optional, uint64_t types, Lengths... lengths) {
    const Index shape[] = {Index(lengths)...};
    static_assert(sizeof...(lengths) <= 4);
    return checked(is_output, is_optional, types, shape, sizeof...(lengths));
  }

  // The next of the settings, which are one array of doubles.
  double number();
  Index setting(Index least, Index most = INT32_MAX);
  bool flag() { return setting(0, 1); }

  bool require(bool condition, const char* problem);
  bool ok() const { return !problem_; }

  // Scratch memory, counted in floats and kept for later calls. What it held before is lost.
  bool reserve(Index shared, Index for_each_thread);
  float* shared() const { return shared_; }
  float* own(Index thread) const { return own_ + thread * own_size_; }

  Index threads() const { return threads_; }
  // From now on one core is left to the thread that runs Python, which helps when it has time.
  void spare_a_core() { spared_ = 1; }

  // `body(task, thread)` for each task, on this thread and on those of XLA that are free. Which
  // thread gets a task varies, so no sum may depend on it. Little `work`, counted in operations
  // on a vector, is not worth waking a thread for.
  template <class Body>
  void parallel(Index tasks, Index work, Body body) {
    if (tasks < 2 || threads_ < 2 || work < 40000) {
      for (Index task = 0; task < tasks; task++) body(task, 0);
    } else {
      share(tasks, &body, [](void* it, Index task, Index thread) { (*(Body*)it)(task, thread); });
    }
  }

 private:
  Buffer checked(bool is_output, bool is_optional, uint64_t types, const Index* shape, Index rank);
  void share(Index tasks, void* body, void (*run)(void*, Index, Index));

  XLA_FFI_CallFrame* frame_ = nullptr;
  Team* team_ = nullptr;
  const char* problem_ = nullptr;
  XLA_FFI_Error_Code code_ = XLA_FFI_Error_Code_INVALID_ARGUMENT;
  Index inputs_ = 0, outputs_ = 0, settings_ = 0, threads_ = 1, spared_ = 0, own_size_ = 0;
  float *shared_ = nullptr, *own_ = nullptr;
};

#define EXPORTED extern "C" __attribute__((visibility("default")))

// Defines the handler `oarlock_<name>`. The function's body follows.
#define KERNEL(name)                                                 \
  static void name##_kernel(Call& call);                             \
  EXPORTED XLA_FFI_Error* oarlock_##name(XLA_FFI_CallFrame* frame) { \
    return Call::handle(frame, name##_kernel);                       \
  }                                                                  \
  static void name##_kernel(Call& call)
