#pragma once

#include "binding/transfers.h"

namespace ranklink {

void bind_rdma(nb::module_& module, nb::class_<ChannelHandle>& channel);

}  // namespace ranklink
