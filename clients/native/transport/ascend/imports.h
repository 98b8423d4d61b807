#pragma once

#include <string_view>

namespace ranklink::ascend {

// Makes a loaded library call `replacement` where it would call a function that it imports.
// False if no library with that file name imports it.
bool redirect_import(std::string_view library, std::string_view function, void* replacement);

}  // namespace ranklink::ascend
