// A library calls its imports through a table of addresses, which its relocations locate.
#include "transport/ascend/imports.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <span>

namespace ranklink::ascend {
namespace {

struct Redirection {
  std::string_view library;
  std::string_view function;
  void* replacement;
  bool is_done = false;
};

const Elf64_Phdr* segment_of(const dl_phdr_info& object, uint32_t type) {
  for (const Elf64_Phdr& segment : std::span(object.dlpi_phdr, object.dlpi_phnum)) {
    if (segment.p_type == type) return &segment;
  }
  return nullptr;
}

// The loader may have made the table read-only, in whole pages.
bool overwrite(const dl_phdr_info& object, uintptr_t slot, void* value) {
  const uintptr_t page_bytes = sysconf(_SC_PAGESIZE), page = slot & -page_bytes;
  const Elf64_Phdr* sealed = segment_of(object, PT_GNU_RELRO);
  const uintptr_t start = sealed ? object.dlpi_addr + sealed->p_vaddr : 0;
  const bool is_sealed =
      sealed && page >= (start & -page_bytes) && page + page_bytes <= start + sealed->p_memsz;
  void* const pointer = reinterpret_cast<void*>(page);
  if (is_sealed && mprotect(pointer, page_bytes, PROT_READ | PROT_WRITE) != 0) return false;
  std::atomic_ref(*reinterpret_cast<void**>(slot)).store(value);
  if (is_sealed) mprotect(pointer, page_bytes, PROT_READ);
  return true;
}

int redirect_in(dl_phdr_info* object, size_t, void* argument) {
  Redirection& wanted = *static_cast<Redirection*>(argument);
  const std::string_view path = object->dlpi_name;
  const Elf64_Phdr* dynamic = segment_of(*object, PT_DYNAMIC);
  if (!dynamic || path.substr(path.rfind('/') + 1) != wanted.library) return 0;
  const uintptr_t base = object->dlpi_addr;
  std::map<int64_t, uintptr_t> values;
  for (auto* entry = reinterpret_cast<const Elf64_Dyn*>(base + dynamic->p_vaddr); entry->d_tag;
       ++entry) {
    values[entry->d_tag] = entry->d_un.d_val;
  }
  // glibc has added the base to these already, and musl has not.
  const auto at = [&](int64_t tag) { return values[tag] + (values[tag] < base ? base : 0); };
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(at(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(at(DT_STRTAB));
  for (const auto& [list, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    for (const Elf64_Rela& relocation : std::span(reinterpret_cast<const Elf64_Rela*>(at(list)),
                                                  values[size] / sizeof(Elf64_Rela))) {
      const auto symbol = ELF64_R_SYM(relocation.r_info);
      if (symbol == 0 || wanted.function != names + symbols[symbol].st_name) continue;
      wanted.is_done = overwrite(*object, base + relocation.r_offset, wanted.replacement);
      if (!wanted.is_done) return 1;
    }
  }
  return 1;
}

}  // namespace

bool redirect_import(std::string_view library, std::string_view function, void* replacement) {
  Redirection wanted{library, function, replacement};
  dl_iterate_phdr(redirect_in, &wanted);
  return wanted.is_done;
}

}  // namespace ranklink::ascend
