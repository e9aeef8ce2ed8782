#pragma once

#include <functional>

namespace keel::test {

/// Keel's searches for nvJPEG's functions come here. In a build without nvJPEG there are none, and it is not defined.
[[gnu::weak]] void* findInNvjpeg(const std::function<void*(const char*)>& find, const char* name);

}  // namespace keel::test
