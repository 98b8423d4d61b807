#include "transport/tls/openssl.h"

#include <dlfcn.h>

#include "base/failure.h"

namespace ranklink::openssl {
namespace {

Failure missing(const std::string& reason) {
  return {Code::kUnavailable, "OpenSSL cannot be loaded (" + reason +
                                  "); install OpenSSL 1.1.1 or later, which is libssl3 on Debian "
                                  "and Ubuntu, and openssl-libs on Red Hat"};
}

void* open_libssl() {
  std::string reason;
  for (const char* name : {"libssl.so.3", "libssl.so.4", "libssl.so.1.1"}) {
    if (void* handle = dlopen(name, RTLD_NOW)) return handle;
    if (reason.empty()) reason = dlerror();
  }
  throw missing(reason);
}

}  // namespace

Library::Library() : handle_(open_libssl()) {}

// This also finds the functions of the libcrypto that libssl was linked with.
void* Library::find(const char* name) const {
  if (void* function = dlsym(handle_, name)) return function;
  throw missing(dlerror());
}

const Library& Library::get() {
  static const Library library;
  return library;
}

}  // namespace ranklink::openssl
