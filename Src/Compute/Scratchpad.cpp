#include "Compute/Scratchpad.h"

#include <bit>
#include <stdexcept>
#include <string>

namespace keel {

void Scratchpad::refuse(std::size_t count, std::size_t elementBytes, std::size_t alignment) {
    if (!std::has_single_bit(alignment) || alignment > largestRequest) {
        throw std::invalid_argument("expected an alignment that is a power of two, found " + std::to_string(alignment));
    }
    throw std::length_error(std::to_string(count) + " elements of size " + std::to_string(elementBytes) +
                            " are more than any memory holds");
}

}  // namespace keel
