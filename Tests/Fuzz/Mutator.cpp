// Edits JSON as a tree. Few edits by byte leave it whole, so most of those would test only the JSON parser.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <string_view>

extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t maxSize);

namespace {

using nlohmann::json;
using Random = std::minstd_rand;

constexpr std::array oddValues{"null",
                               "true",
                               "false",
                               "0",
                               "1",
                               "-1",
                               "3",
                               "0.5",
                               "1e-300",
                               "1e300",
                               "4096",
                               "1048576",
                               "2147483647",
                               "4294967296",
                               "72057594037927936",
                               "[]",
                               "[0, 0]",
                               "{}",
                               R"("")",
                               "18446744073709551615",
                               R"(" ")",
                               R"("é")",
                               R"({"__float__": "NaN"})"};

/// A tree cannot hold two equal keys, so the second ends in this character until it is text.
constexpr char twinMark = '\x02';
constexpr std::string_view writtenTwinMark = "\\u0002";

json::iterator anyChild(json& parent, Random& random) {
    return std::next(parent.begin(), static_cast<std::ptrdiff_t>(random() % parent.size()));
}

bool hasChildren(const json& value) {
    return value.is_structured() && !value.empty();
}

/// Going down level by level gives a few settings the same chance as a whole vocabulary.
json& anyParent(json& root, Random& random) {
    json& child = *anyChild(root, random);
    return hasChildren(child) && random() % 4 != 0 ? anyParent(child, random) : root;
}

void edit(json& root, Random& random) {
    const json another = *anyChild(anyParent(root, random), random);
    json& parent = anyParent(root, random);
    const json::iterator child = anyChild(parent, random);
    switch (random() % 5) {
        case 0: parent.erase(child); break;
        case 1: *child = another; break;
        case 2:
            if (parent.is_array()) {
                parent.insert(child, json(*child));
            } else {
                parent[child.key() + twinMark] = another;
            }
            break;
        default: *child = json::parse(oddValues[random() % oddValues.size()]);
    }
}

/// Empty unless the text is JSON with something in it.
std::string edited(std::string_view text, Random& random) {
    json root = json::parse(text, nullptr, false);
    if (!hasChildren(root)) return {};
    edit(root, random);
    std::string result = root.dump();
    if (const std::size_t at = result.find(writtenTwinMark); at != std::string::npos) {
        result.erase(at, writtenTwinMark.size());
    }
    return result;
}

/// In a safetensors file the JSON lies between its length and the data.
std::string editedFile(std::string_view bytes, Random& random) {
    std::uint64_t length = 0;
    if (bytes.size() < sizeof length) return {};
    std::memcpy(&length, bytes.data(), sizeof length);
    if (length > bytes.size() - sizeof length) return edited(bytes, random);

    const std::string_view data = bytes.substr(sizeof length + length);
    const std::string header = edited(bytes.substr(sizeof length, length), random);
    if (header.empty()) return {};
    length = header.size();
    return std::string{reinterpret_cast<const char*>(&length), sizeof length}.append(header).append(data);
}

}  // namespace

extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t maxSize, unsigned seed) {
    Random random{seed};
    const std::string result = random() % 4 != 0 ? editedFile({data, size}, random) : "";
    if (result.empty() || result.size() > maxSize) return LLVMFuzzerMutate(data, size, maxSize);
    std::ranges::copy(result, data);
    return result.size();
}
