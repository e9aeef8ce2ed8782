#include "Formats/Support/PendingFolder.h"

#include <random>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

#include "Formats/Support/File.h"
#include "Formats/Support/OpenFolder.h"

namespace keel::formats {
namespace {

namespace fs = std::filesystem;

/// Without any "/" or "/." at its end. To normalize all of it would misread ".." after a link.
fs::path endingInName(fs::path path) {
    while ((!path.has_filename() || path.filename() == ".") && path.has_relative_path() && path.has_parent_path())
        path = path.parent_path();
    return path;
}

}  // namespace

PendingFolder::PendingFolder(const fs::path& path) : path_(endingInName(path)) {
    requireNew();
    if (path_.empty()) throw std::invalid_argument("the output folder has no name");
    if (path_.filename() == "..") throw std::invalid_argument("the output folder must end with a new name, not '..'");
    const fs::path parent = path_.has_parent_path() ? path_.parent_path() : ".";
    makeFolders(parent);
    requireNew();  // A path through a missing folder and back shows only now where it leads.
    fs::path temporary = parent / (".keel-" + std::to_string(std::random_device{}()) + ".partial");
    if (std::error_code error; !create_directory(temporary, error)) fail(path_, "cannot be made: " + error.message());
    temporary_ = std::move(temporary);
}

PendingFolder::~PendingFolder() {
    if (std::error_code ignored; !temporary_.empty()) remove_all(temporary_, ignored);
}

void PendingFolder::requireNew() const {
    if (isListed(path_)) fail(path_, "exists already; name a new folder");
}

void PendingFolder::commit() {
    const OpenFolder parent{path_};
    requireNew();
    std::error_code error;
    rename(temporary_, path_, error);
    if (error) fail(path_, "cannot be written: " + error.message());
    temporary_.clear();
    parent.sync();
}

}  // namespace keel::formats
