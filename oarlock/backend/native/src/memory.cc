// Keeping a step's scratch memory for the next step, in huge pages.
//
// XLA allocates it anew at each step, and glibc maps a large block afresh. Faulting that in can take
// as long as the step's arithmetic. XLA has no setting for its allocator, so its library's own
// imports of `posix_memalign` and `free` are pointed here. Every block is still malloc's, so it may
// be freed by any route. No other library is touched.
#include "call.h"

#if defined(__linux__) && defined(__GLIBC__)
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

// glibc keeps smaller blocks by itself.
constexpr size_t HUGE_PAGE = 1 << 21, LARGE = 1 << 25;

constexpr int IDLE_SECONDS = 5, WAITS = 50, WAIT_MICROSECONDS = 50;
// A virtual machine may have to ask its host for each huge page, which takes several steps' time.
// So a block gets them only once it has proved to be needed again and again.
constexpr int USES_IN_SMALL_PAGES = 8;

// Only the latest large block is kept, and only until the next is asked for. So no more are held
// than were in use together.
void *latest, *kept;
// How often the latest block has been handed out again, and its size.
size_t reuses, latest_room;
// Null, unless a block was kept lately, and unless a thread is waiting to give it back.
void *is_fresh, *is_watched;

void* exchange(void*& place, void* block) {
  return __atomic_exchange_n(&place, block, __ATOMIC_SEQ_CST);
}

template <class T>
T read(T& place) {
  return __atomic_load_n(&place, __ATOMIC_SEQ_CST);
}

bool suits(size_t room, size_t size) { return size <= room && room <= 2 * size; }

// XLA frees a step's block only after its results are ready, so the next step may come first.
void* take_kept(size_t size) {
  void* found = exchange(kept, nullptr);
  if (!read(reuses) || !suits(read(latest_room), size)) return found;
  for (int turn = 0; !found && turn < WAITS; turn++) {
    bool is_out = read(latest);
    usleep(WAIT_MICROSECONDS);
    found = exchange(kept, nullptr);
    if (!is_out) break;
  }
  return found;
}

int allocate(void** block, size_t alignment, size_t size) {
  if (size < LARGE || alignment > HUGE_PAGE) return posix_memalign(block, alignment, size);
  void* found = take_kept(size);
  if (size_t room = malloc_usable_size(found); !suits(room, size)) {
    free(found);
    if (int error = posix_memalign(&found, HUGE_PAGE, size)) return error;
    __atomic_store_n(&reuses, 0, __ATOMIC_RELAXED);
  } else if (__atomic_add_fetch(&reuses, 1, __ATOMIC_RELAXED) == USES_IN_SMALL_PAGES) {
    size_t whole = room / HUGE_PAGE * HUGE_PAGE;
    if (!madvise(found, whole, MADV_HUGEPAGE)) madvise(found, whole, MADV_DONTNEED);
  }
  __atomic_store_n(&latest_room, malloc_usable_size(found), __ATOMIC_RELAXED);
  exchange(latest, *block = found);
  return 0;
}

void* give_back_when_idle(void*) {
  while (exchange(is_fresh, nullptr)) sleep(IDLE_SECONDS);
  exchange(is_watched, nullptr);
  free(exchange(kept, nullptr));
  return nullptr;
}

void deallocate(void* block) {
  void* expected = block;
  bool is_latest = block && uintptr_t(block) % HUGE_PAGE == 0 &&
                   __atomic_compare_exchange_n(&latest, &expected, nullptr, false, __ATOMIC_SEQ_CST,
                                               __ATOMIC_SEQ_CST);
  if (!is_latest) return free(block);
  free(exchange(kept, block));
  exchange(is_fresh, block);
  if (exchange(is_watched, block)) return;
  if (pthread_t thread; !pthread_create(&thread, nullptr, give_back_when_idle, nullptr)) {
    pthread_detach(thread);
  } else {
    exchange(is_fresh, nullptr), give_back_when_idle(nullptr);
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
  exchange(*freeing, (void*)deallocate), exchange(*allocating, (void*)allocate);
  return 1;
}

}  // namespace

// For the loaded library whose path has `name` in it. It gives whether that could be done.
EXPORTED int oarlock_watch_memory(const char* name) { return dl_iterate_phdr(redirect, (void*)name); }

EXPORTED void oarlock_release_memory() { free(exchange(kept, nullptr)); }
#else
EXPORTED int oarlock_watch_memory(const char*) { return 0; }
EXPORTED void oarlock_release_memory() {}
#endif
