#pragma once

#include <string_view>

namespace keel::test {

/// The input is a file of data, for a decoder and then for a classifier.
void readExamples(std::string_view bytes);
/// The input is a run's training.json, then its checkpoint, and then the log within a sound checkpoint.
void resumeRun(std::string_view bytes);

}  // namespace keel::test
