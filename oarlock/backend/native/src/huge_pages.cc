// Huge pages for XLA's large buffers, as NumPy asks for them for its arrays.
//
// XLA allocates the memory of a step anew at each step, and glibc maps a large block afresh. In
// small pages, faulting it in can take as long as the step's arithmetic. XLA has no setting for its
// allocator, so its library's own import of `posix_memalign` is pointed here. The memory still comes
// from that function, and no other library is touched.
#include "call.h"

#if defined(__linux__) && defined(__GLIBC__)
#include <link.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

int allocate(void** block, size_t alignment, size_t size) {
  static_assert(sizeof(size_t) == 8);
  int error = posix_memalign(block, alignment, size);
  if (!error && size >= 1 << 22) {
    uintptr_t before = uintptr_t(*block) % getpagesize();
    madvise((char*)*block - before, before + size, MADV_HUGEPAGE);
  }
  return error;
}

int redirect(dl_phdr_info* library, size_t, void* name) {
  if (!strstr(library->dlpi_name, (const char*)name)) return 0;
  const ElfW(Dyn)* entry = nullptr;
  uintptr_t sealed = 0, sealed_end = 0, tables[DT_JMPREL + 1] = {};
  for (auto* header = library->dlpi_phdr; header < library->dlpi_phdr + library->dlpi_phnum; header++) {
    uintptr_t start = library->dlpi_addr + header->p_vaddr;
    if (header->p_type == PT_DYNAMIC) entry = (const ElfW(Dyn)*)start;
    if (header->p_type == PT_GNU_RELRO) sealed = start, sealed_end = start + header->p_memsz;
  }
  for (; entry && entry->d_tag != DT_NULL; entry++) {
    if (entry->d_tag > 0 && entry->d_tag <= DT_JMPREL) tables[entry->d_tag] = entry->d_un.d_ptr;
  }
  if (tables[DT_PLTREL] != DT_RELA || tables[DT_JMPREL] < library->dlpi_addr) return 0;
  auto* imports = (const ElfW(Rela)*)tables[DT_JMPREL];
  for (auto* it = imports; it < imports + tables[DT_PLTRELSZ] / sizeof *it; it++) {
    auto& symbol = ((const ElfW(Sym)*)tables[DT_SYMTAB])[ELF64_R_SYM(it->r_info)];
    if (strcmp((const char*)tables[DT_STRTAB] + symbol.st_name, "posix_memalign")) continue;
    uintptr_t slot = library->dlpi_addr + it->r_offset;
    // A table that the loader made read-only is left so.
    if (slot >= sealed && slot < sealed_end) return 0;
    __atomic_store_n((decltype(&allocate)*)slot, &allocate, __ATOMIC_SEQ_CST);
    return 1;
  }
  return 0;
}

}  // namespace

// For the loaded library whose path has `name` in it. It gives whether that could be done.
EXPORTED int oarlock_ask_for_huge_pages(const char* name) {
  return dl_iterate_phdr(redirect, (void*)name);
}
#else
EXPORTED int oarlock_ask_for_huge_pages(const char*) { return 0; }
#endif
