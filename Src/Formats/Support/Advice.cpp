#include "Formats/Support/Advice.h"

#include <algorithm>
#include <optional>

#include "Formats/Support/File.h"

namespace keel::formats {
namespace {

namespace fs = std::filesystem;

/// The name that sorts first, of those with this extension.
std::optional<std::string> firstWith(const fs::path& folder, const char* extension) {
    if (!isFolder(folder)) return std::nullopt;
    for (const fs::directory_entry& entry : listFolder(folder)) {
        if (entry.path().extension() == extension) return entry.path().filename();
    }
    return std::nullopt;
}

}  // namespace

std::string adviceOnForm(const fs::path& folder) {
    if (const auto name = firstWith(folder, ".safetensors"); name && name != "adapter_model.safetensors") return {};
    for (const char* const extension : {".gguf", ".bin", ".pth", ".pt", ".onnx", ".h5", ".msgpack"}) {
        if (const auto name = firstWith(folder, extension)) {
            return "; it has " + *name + ", but Keel reads only safetensors: download those, or convert the model " +
                   "with save_pretrained in transformers";
        }
    }
    return {};
}

bool hasWeights(const fs::path& folder) {
    const auto holdsWeights = [](const fs::directory_entry& entry) {
        return entry.path().extension() == ".safetensors" && entry.path().filename() != "adapter_model.safetensors";
    };
    return std::ranges::any_of(listFolder(folder), holdsWeights) || !adviceOnForm(folder).empty();
}

std::string adviceOnWeights(const fs::path& folder) {
    if (std::string advice = adviceOnForm(folder); !advice.empty()) return advice;
    const auto name = firstWith(folder, ".safetensors");
    if (name == "adapter_model.safetensors") return "; it is an adapter, whose base model ModelFiles finds";
    if (!name) return "; download the weights";
    return name->find("-of-") != std::string::npos ? "; it has the shard " + *name + ", so download the index too"
                                                   : "; if " + *name + " holds the weights, rename it";
}

}  // namespace keel::formats
