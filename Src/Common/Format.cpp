#include "Common/Format.h"

namespace keel {

std::string formatErased(std::string_view pattern, std::format_args arguments) {
    return std::vformat(pattern, arguments);
}

}  // namespace keel
