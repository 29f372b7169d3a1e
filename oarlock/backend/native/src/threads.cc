#include "threads.h"

#include <sched.h>
#include <time.h>

#include "atomic.h"

namespace {

constexpr Index MOST_TEAMS = 64;
// Waking a thread takes about this long, so a helper waits as long for the next kernel's tasks.
constexpr Index LINGER_NANOSECONDS = 50000;

Team teams[MOST_TEAMS];
Index teams_in_use, thread_count;
// A bit for each helper that is scheduled or running. Its position is the helper's number.
uint64_t helpers;
// Where Python's thread last lent itself.
int lender_core = -1;

void pause() {
#ifdef __x86_64__
  _mm_pause();
#else
  asm volatile("yield");
#endif
}

Index nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

// Negative where the system does not say.
int current_core() {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}

// XLA starts a burst on a new thread while the last one's is still running. So Linux may put it on
// the lender's core, and takes milliseconds to part them. Barred from there, it moves at once.
void leave_lenders_core() {
#ifdef __linux__
  cpu_set_t allowed, others;
  int core = current_core();
  if (core < 0 || read(lender_core) != core || !replace(lender_core, core, -1)) return;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
  others = allowed;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

// A core starts on the same share in every kernel, and so on the samples that its cache holds.
// When that is done, it takes from the far end of another's.
Index next_task(Team& team, Index thread) {
  if (int core = current_core(); core >= 0) thread = core;
  for (Index turn = 0;; turn++) {
    uint64_t& share = team.share[(thread + turn) % team.shares].left;
    for (uint64_t left; left = read(share), uint32_t(left) < left >> 32;) {
      if (replace(share, left, turn ? left - (uint64_t(1) << 32) : left + 1)) {
        return turn ? (left >> 32) - 1 : uint32_t(left);
      }
    }
  }
}

// The team's other fields are read after the claim, when its owner has to wait for this task.
bool work(Team& team, Index thread) {
  bool worked = false;
  while (Index left = read(team.unclaimed)) {
    if (!replace(team.unclaimed, left, left - 1)) continue;
    team.run(team.body, next_task(team, thread), thread);
    __atomic_add_fetch(&team.finished, 1, __ATOMIC_SEQ_CST);
    worked = true;
  }
  return worked;
}

bool work_in_any_team(Index thread) {
  bool worked = false;
  for (Index at = 0; at < read(teams_in_use); at++) worked |= work(teams[at], thread);
  return worked;
}

bool take_number(Index number) {
  uint64_t bit = uint64_t(1) << number;
  return !(read(helpers) & bit || __atomic_fetch_or(&helpers, bit, __ATOMIC_SEQ_CST) & bit);
}

void release_number(Index number) {
  __atomic_and_fetch(&helpers, ~(uint64_t(1) << number), __ATOMIC_SEQ_CST);
}

void help(void* number) {
  FlushedSubnormals flushed;
  for (Index last = nanoseconds(); nanoseconds() - last < LINGER_NANOSECONDS; pause()) {
    if (work_in_any_team((Index)number)) last = nanoseconds();
  }
  release_number((Index)number);
}

bool failed(const XLA_FFI_Api* api, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args arguments = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  if (error) api->XLA_FFI_Error_Destroy(&arguments);
  return error;
}

void call_helper(XLA_FFI_CallFrame* frame, Index number) {
  if (!take_number(number)) return;
  XLA_FFI_ThreadPool_Schedule_Args arguments = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE,
                                                nullptr, frame->ctx, help, (void*)number};
  if (failed(frame->api, frame->api->XLA_FFI_ThreadPool_Schedule(&arguments))) release_number(number);
}

}  // namespace

// For a short while, this thread is the helper that was spared. Returns whether it had a task.
EXPORTED int oarlock_lend_thread() {
  Index number = read(thread_count) - 1;
  if (number < 1 || !take_number(number)) return false;
  FlushedSubnormals flushed;
  __atomic_store_n(&lender_core, current_core(), __ATOMIC_RELAXED);
  bool worked = false;
  for (Index start = nanoseconds(); nanoseconds() - start < LINGER_NANOSECONDS; pause()) {
    worked |= work_in_any_team(number);
  }
  release_number(number);
  return worked;
}

Team* take_team() {
  for (;; sched_yield()) {
    for (Index at = 0; at < MOST_TEAMS; at++) {
      if (!replace(teams[at].is_taken, false, true)) continue;
      for (Index used; (used = read(teams_in_use)) <= at;) replace(teams_in_use, used, at + 1);
      return &teams[at];
    }
  }
}

void release_team(Team* team) { __atomic_store_n(&team->is_taken, false, __ATOMIC_SEQ_CST); }

// The first answer stands, since any helper may come to any team.
Index count_threads(XLA_FFI_CallFrame* frame) {
  if (Index known = read(thread_count)) return known;
  int64_t count = 1;
  XLA_FFI_ThreadPool_NumThreads_Args arguments = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE,
                                                  nullptr, frame->ctx, &count};
  if (failed(frame->api, frame->api->XLA_FFI_ThreadPool_NumThreads(&arguments))) count = 1;
  replace(thread_count, Index(0), clamp(count, 1, MOST_THREADS));
  return read(thread_count);
}

// The caller works too, and waits only for tasks that have begun. So a busy pool cannot stall it.
void Call::share(Index tasks, void* body, void (*run)(void*, Index, Index)) {
  Team& team = *team_;
  if (spared_) leave_lenders_core();
  for (Index at = 0; at < threads_; at++) {
    team.share[at].left = at * tasks / threads_ | uint64_t((at + 1) * tasks / threads_) << 32;
  }
  team.shares = threads_, team.body = body, team.run = run, team.finished = 0;
  __atomic_store_n(&team.unclaimed, tasks, __ATOMIC_SEQ_CST);
  for (Index number = 1; number < min(threads_ - spared_, tasks); number++) {
    call_helper(frame_, number);
  }
  work(team, 0);
  for (Index turns = 0; read(team.finished) < tasks; turns++) {
    if (turns < 4096) {
      pause();
    } else {
      sched_yield();
    }
  }
}
