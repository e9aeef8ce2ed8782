#include "Pipeline/Serialization/Checkpoint.h"

#include <stdexcept>

namespace keel::pipeline {

std::uint64_t fingerprintOf(const PipelineGraph&, int) {
    return 0;
}
std::string encode(const Checkpoint&) {
    throw std::logic_error("to be written");
}
Checkpoint decodeCheckpoint(std::string_view) {
    throw std::logic_error("to be written");
}

}  // namespace keel::pipeline
