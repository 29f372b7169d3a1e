#include "call.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "threads.h"

namespace {

constexpr Index HUGE_PAGE = 1 << 21;

bool answered_metadata(XLA_FFI_CallFrame* frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) {
    return false;
  }
  XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                           XLA_FFI_API_MINOR};
  metadata->traits = 0;
  metadata->state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
  return true;
}

}  // namespace

XLA_FFI_Error* Call::handle(XLA_FFI_CallFrame* frame, void (*kernel)(Call&)) {
  if (answered_metadata(frame)) return nullptr;
  FlushedSubnormals flushed;
  Call call;
  call.frame_ = frame, call.threads_ = count_threads(frame), call.team_ = take_team();
  kernel(call);
  release_team(call.team_);
  call.require(call.inputs_ == frame->args.size && call.outputs_ == frame->rets.size,
               "A kernel of oarlock got too many buffers.");
  if (call.ok()) return nullptr;
  XLA_FFI_Error_Create_Args arguments = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                         call.problem_, call.code_};
  return frame->api->XLA_FFI_Error_Create(&arguments);
}

bool Call::require(bool condition, const char* problem) {
  if (!condition && !problem_) problem_ = problem;
  return ok();
}

Buffer Call::checked(bool is_output, bool is_optional, uint64_t types, const Index* shape,
                     Index rank) {
  const Buffer nothing = {};
  Index at = is_output ? outputs_++ : inputs_++;
  if (!require(at < (is_output ? frame_->rets.size : frame_->args.size),
               "A kernel of oarlock got too few buffers.")) {
    return nothing;
  }
  auto* given = (XLA_FFI_Buffer*)(is_output ? frame_->rets.rets : frame_->args.args)[at];
  if (is_optional && given->rank == 1 && given->dims[0] == 0) return nothing;
  require(given->dtype < 64 && types >> given->dtype & 1,
          "A kernel of oarlock got a buffer of the wrong type.");
  Buffer buffer = {given->data, {1, 1, 1, 1}, given->dtype};
  bool fits = given->rank == rank || rank == ANY;
  for (Index axis = 0; fits && axis < given->rank; axis++) {
    buffer.shape[rank == ANY ? 0 : axis] *= given->dims[axis];
  }
  for (Index axis = 0; fits && axis < max(rank, 1); axis++) {
    fits = buffer.shape[axis] > 0 && (shape[axis] == ANY || shape[axis] == buffer.shape[axis]);
  }
  return require(fits, "A kernel of oarlock got a buffer of the wrong shape.") ? buffer : nothing;
}

double Call::number() {
  const XLA_FFI_Attrs& attributes = frame_->attrs;
  bool is_array = attributes.size == 1 && attributes.types[0] == XLA_FFI_AttrType_ARRAY;
  auto* all = is_array ? (XLA_FFI_Array*)attributes.attrs[0] : nullptr;
  bool is_there = all && all->dtype == XLA_FFI_DataType_F64 && settings_ < (Index)all->size;
  if (!require(is_there, "A kernel of oarlock got too few settings.")) return 0;
  return ((double*)all->data)[settings_++];
}

Index Call::setting(Index least, Index most) {
  double value = number();
  bool fits = value >= least && value <= most;
  return require(fits, "A kernel of oarlock got a setting out of range.") ? Index(value) : least;
}

bool Call::reserve(Index shared, Index for_each_thread) {
  if (!ok()) return false;
  shared = round_up(shared, 32), own_size_ = round_up(for_each_thread, 32);
  Index size = shared + threads_ * own_size_;
#ifdef __SANITIZE_ADDRESS__  // It then sees where the memory ends.
  bool is_kept = false;
  Index bytes = 4 * size;
#else
  bool is_kept = size <= team_->scratch_size;
  Index bytes = round_up(4 * size, HUGE_PAGE);
#endif
  if (!is_kept) {
    free(team_->scratch);
    void* memory = nullptr;
    bool is_there = size < Index(1) << 50 && !posix_memalign(&memory, HUGE_PAGE, bytes);
    team_->scratch = (float*)memory, team_->scratch_size = is_there ? bytes / 4 : 0;
    if (!is_there) code_ = XLA_FFI_Error_Code_RESOURCE_EXHAUSTED;
    if (!require(is_there, "Out of memory for the scratch of a kernel of oarlock.")) return false;
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  }
  shared_ = team_->scratch, own_ = shared_ + shared;
  return true;
}
