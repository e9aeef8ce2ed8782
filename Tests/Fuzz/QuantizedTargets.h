#pragma once

#include <string_view>

namespace keel::test {

/// The input is JSON with a quantization_config, and tensors as [type, shape, bytes to repeat].
void readQuantized(std::string_view bytes);

}  // namespace keel::test
