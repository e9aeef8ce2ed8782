module;

#include <memory>

module Keel.Cuda:Allocator;

import Keel.Compute;

namespace keel {

std::shared_ptr<detail::Allocator> makeCudaAllocator(DeviceId device);

}  // namespace keel
