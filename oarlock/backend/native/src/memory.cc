// Keeping a step's scratch memory for the next step, in huge pages.
//
// XLA allocates it anew at each step, and glibc maps a large block afresh. Faulting that in can take
// as long as the step's arithmetic. XLA has no setting for its allocator, so its library's own
// imports of `posix_memalign` and `free` are pointed here. Every block is still malloc's, so it may
// be freed by any route. No other library is touched.
#include "atomic.h"
#include "call.h"

#if defined(__linux__) && defined(__GLIBC__)
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

// glibc keeps small blocks by itself. It may give a medium one back, and always does a large one.
constexpr size_t HUGE_PAGE = 1 << 21, MEDIUM = 1 << 22, LARGE = 1 << 25;

constexpr int IDLE_SECONDS = 15, WAITS = 50, WAIT_MICROSECONDS = 50;
// A virtual machine may have to ask its host for each huge page, which takes several steps' time.
// So a block gets them only once it has proved to be needed again and again.
constexpr size_t USES_IN_SMALL_PAGES = 8;

bool suits(size_t room, size_t size) { return size <= room && room <= 2 * size; }

// For one block, which is either `out` with XLA or `kept`.
struct Slot {
  void *out, *kept;
  size_t room, reuses;

  bool awaits(size_t size) { return read(reuses) && suits(read(room), size) && read(out); }

  void* reuse(size_t size) {
    void* block = suits(read(room), size) ? exchange(kept, nullptr) : nullptr;
    size_t its_room = malloc_usable_size(block), whole = its_room / HUGE_PAGE * HUGE_PAGE;
    // Another thread may have changed the slot meanwhile.
    if (!suits(its_room, size)) return free(block), nullptr;
    if (__atomic_add_fetch(&reuses, 1, __ATOMIC_RELAXED) == USES_IN_SMALL_PAGES) {
      if (!madvise(block, whole, MADV_HUGEPAGE)) madvise(block, whole, MADV_DONTNEED);
    }
    return exchange(out, block), block;
  }

  void release() { free(exchange(kept, nullptr)); }
};

// The latest large block, and the latest two medium ones, since such a step may be queued behind
// another. They are kept only until one of their kind is asked for that they do not suit. So no more
// are held than were in use together.
Slot slots[3], &large = slots[0], *const medium = slots + 1;
size_t medium_count;
// Whether a block was kept lately, and whether a thread is waiting to give it back.
bool is_fresh, is_watched;

void* reused(size_t size) {
  if (size < LARGE) {
    void* block = medium[0].reuse(size);
    return block ? block : medium[1].reuse(size);
  }
  // XLA frees a step's block only after its results are ready, so the next step may come first.
  for (int turn = 0; turn < WAITS && large.awaits(size); turn++) usleep(WAIT_MICROSECONDS);
  return large.reuse(size);
}

int allocate(void** block, size_t alignment, size_t size) {
  if (size < MEDIUM || alignment > HUGE_PAGE) return posix_memalign(block, alignment, size);
  if ((*block = reused(size))) return 0;
  Slot& slot = size < LARGE ? medium[__atomic_add_fetch(&medium_count, 1, __ATOMIC_RELAXED) % 2] : large;
  size < LARGE ? (medium[0].release(), medium[1].release()) : large.release();
  if (int error = posix_memalign(block, HUGE_PAGE, size)) return error;
  exchange(slot.reuses, 0), exchange(slot.room, malloc_usable_size(*block)), exchange(slot.out, *block);
  return 0;
}

void release_all() {
  for (Slot& slot : slots) slot.release();
}

void* give_back_when_idle(void*) {
  while (exchange(is_fresh, false)) sleep(IDLE_SECONDS);
  exchange(is_watched, false);
  release_all();
  return nullptr;
}

bool keep(void* block) {
  for (Slot& slot : slots) {
    if (replace<void*>(slot.out, block, nullptr)) return free(exchange(slot.kept, block)), true;
  }
  return false;
}

void deallocate(void* block) {
  if (!block || uintptr_t(block) % HUGE_PAGE || !keep(block)) return free(block);
  exchange(is_fresh, true);
  if (exchange(is_watched, true)) return;
  if (pthread_t thread; !pthread_create(&thread, nullptr, give_back_when_idle, nullptr)) {
    pthread_detach(thread);
  } else {
    exchange(is_fresh, false), give_back_when_idle(nullptr);
  }
}

int redirect(dl_phdr_info* library, size_t, void* name) {
  if (!strstr(library->dlpi_name, (const char*)name)) return 0;
  const ElfW(Dyn)* entry = nullptr;
  uintptr_t sealed = 0, sealed_end = 0, tables[DT_JMPREL + 1] = {};
  for (Index at = 0; at < library->dlpi_phnum; at++) {
    const auto& header = library->dlpi_phdr[at];
    uintptr_t start = library->dlpi_addr + header.p_vaddr;
    if (header.p_type == PT_DYNAMIC) entry = (const ElfW(Dyn)*)start;
    if (header.p_type == PT_GNU_RELRO) sealed = start, sealed_end = start + header.p_memsz;
  }
  for (; entry && entry->d_tag != DT_NULL; entry++) {
    if (entry->d_tag > 0 && entry->d_tag <= DT_JMPREL) tables[entry->d_tag] = entry->d_un.d_ptr;
  }
  if (tables[DT_PLTREL] != DT_RELA || tables[DT_JMPREL] < library->dlpi_addr) return 0;
  void **allocating = nullptr, **freeing = nullptr;
  auto* imports = (const ElfW(Rela)*)tables[DT_JMPREL];
  for (auto* it = imports; it < imports + tables[DT_PLTRELSZ] / sizeof *it; it++) {
    auto& symbol = ((const ElfW(Sym)*)tables[DT_SYMTAB])[ELF64_R_SYM(it->r_info)];
    const char* imported = (const char*)tables[DT_STRTAB] + symbol.st_name;
    uintptr_t slot = library->dlpi_addr + it->r_offset;
    // A table that the loader made read-only is left so.
    if (slot >= sealed && slot < sealed_end) continue;
    if (!strcmp(imported, "posix_memalign")) allocating = (void**)slot;
    if (!strcmp(imported, "free")) freeing = (void**)slot;
  }
  if (!allocating || !freeing) return 0;
  exchange(*freeing, deallocate), exchange(*allocating, allocate);
  return 1;
}

}  // namespace

// For the loaded library whose path has `name` in it. It gives whether that could be done.
EXPORTED int oarlock_watch_memory(const char* name) { return dl_iterate_phdr(redirect, (void*)name); }

EXPORTED void oarlock_release_memory() { release_all(); }
#else
EXPORTED int oarlock_watch_memory(const char*) { return 0; }
EXPORTED void oarlock_release_memory() {}
#endif
