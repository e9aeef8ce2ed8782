#include "Formats/CompanionFiles.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <set>
#include <span>
#include <string>
#include <system_error>

#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"
#include "Formats/Support/OpenFolder.h"

namespace keel::formats {
namespace {

namespace fs = std::filesystem;

bool isHidden(const fs::path& file) {
    return file.filename().string().starts_with('.');
}

bool holdsWeights(const fs::path& file) {
    constexpr std::array extensions{".bin",       ".checkpoint", ".ckpt",    ".distcp", ".gguf",        ".h5",
                                    ".keras",     ".llamafile",  ".msgpack", ".nemo",   ".npz",         ".onnx",
                                    ".onnx_data", ".ot",         ".pt",      ".pth",    ".safetensors", ".tflite"};
    return file.string().ends_with(".index.json") || std::ranges::count(extensions, file.extension()) > 0;
}

/// A link becomes a file of its own, since those in the Hugging Face cache are relative.
void copyFile(const fs::path& from, const fs::path& to) {
    if (std::error_code ignored; is_other(from, ignored)) return;
    const File original{from};
    PendingFile copy{to};
    for (std::string piece; original.appendTo(piece, std::size_t{1} << 20) > 0; piece.clear())
        copy.append(std::as_bytes(std::span{piece}));
    copy.commit();
}

}  // namespace

void copyCompanionFiles(const fs::path& from, const fs::path& to) {
    // Any other folder within holds the model in another form, such as ONNX.
    std::set<fs::path> folders{"additional_chat_templates"};
    if (isListed(from / "modules.json")) {
        for (const JsonValue& module : readJson(from / "modules.json").elements())
            folders.emplace(module.optional("path").text(""));
    }
    for (const fs::directory_entry& entry : listFolder(from)) {
        const fs::path name = entry.path().filename();
        if (!isFolder(entry)) {
            // With training.json, the copy would pass for a run that a resume may write over.
            if (isHidden(name) || holdsWeights(name) || name == "config.json" || name == "training.json") continue;
            copyFile(entry, to / name);
        } else if (folders.contains(name)) {
            makeFolders(to / name);
            for (const fs::directory_entry& inner : listFolder(entry)) {
                if (!isFolder(inner) && !isHidden(inner)) copyFile(inner, to / name / inner.path().filename());
            }
        }
    }
}

}  // namespace keel::formats
