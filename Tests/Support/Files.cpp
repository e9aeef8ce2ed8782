#include "Support/Files.h"

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace keel::test {

std::filesystem::path sourcePath(const std::filesystem::path& relative) {
    const char* const moved = std::getenv("KEEL_SOURCE_DIR");
    return (moved != nullptr ? moved : KEEL_SOURCE_DIR) / relative;
}

std::string readFile(const std::filesystem::path& path) {
    const std::ifstream file{path, std::ios::binary};
    if (!file) throw std::runtime_error("cannot read " + path.string());
    std::ostringstream bytes;
    bytes << file.rdbuf();
    return bytes.str();
}

void writeFile(const std::filesystem::path& path, std::string_view bytes) {
    std::ofstream file{path, std::ios::binary};
    if (!(file << bytes).flush()) throw std::runtime_error("cannot write " + path.string());
}

TemporaryFolder::TemporaryFolder() {
    std::string pattern = std::filesystem::temp_directory_path() / "keel-test-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
    path_ = pattern;
}

TemporaryFolder::TemporaryFolder(const std::filesystem::path& original) : TemporaryFolder() {
    std::filesystem::copy(original, path_, std::filesystem::copy_options::recursive);
}

TemporaryFolder::~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
}

}  // namespace keel::test
