#include "FineTuning/OutputFolder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

#include "Formats/Support/File.h"
#include "Formats/Support/OpenFolder.h"

namespace keel::tuning {
namespace {

namespace fs = std::filesystem;
using namespace formats;

constexpr const char* settingsName = "training.json";

bool isPartial(const fs::path& file) {
    return file.filename().string().starts_with(".keel-") && file.extension() == ".partial";
}

/// With links followed and no dots, so that making it cannot lead anywhere else.
fs::path resolved(const fs::path& folder) {
    std::error_code error;
    // The first pass follows links only as far as the path exists, and its dots may then bring more to light.
    fs::path path = weakly_canonical(absolute(folder, error), error);
    if (!error) path = weakly_canonical(path, error);
    if (error || folder.empty()) fail(folder, "cannot be the output: " + (error ? error.message() : "it has no name"));
    return path;
}

bool holdsModel(const fs::path& folder, const fs::path& model) {
    std::error_code ignored;
    if (equivalent(folder, model, ignored)) return true;
    for (const fs::directory_entry& file : listFolder(model)) {
        if (equivalent(folder, canonical(file, ignored).parent_path(), ignored)) return true;
    }
    return false;
}

}  // namespace

void OutputFolder::check(const fs::path& folder, const fs::path& model, bool resumes) {
    const fs::path path = resolved(folder);
    if (!isListed(path)) return;
    if (!isFolder(path)) fail(folder, "is not a folder");
    if (holdsModel(path, model)) fail(folder, "holds the model that is to be trained; choose another output");
    if (isListed(path / settingsName)) {
        if (!resumes) fail(folder, "holds an earlier run; resume that, or choose another output");
        return;
    }
    for (const fs::directory_entry& file : listFolder(path)) {
        if (isPartial(file) || file.path().filename() == "lost+found") continue;
        fail(folder, "has other files, such as " + quote(file.path().filename().string()) +
                         "; choose a new or an empty folder");
    }
}

OutputFolder::OutputFolder(const fs::path& folder, const fs::path& model, bool resumes) : path_(resolved(folder)) {
    makeFolders(path_);
    descriptor_ = ::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor_ < 0) fail(folder, "cannot be opened: " + std::generic_category().message(errno));
    try {
        // Some network file systems have no locks, and are of use all the same.
        if (::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
            fail(folder, "is in use by another run");
        check(folder, model, resumes);
        for (const fs::directory_entry& file : listFolder(path_)) {
            if (isPartial(file)) ::unlink(file.path().c_str());
        }
    } catch (...) {
        ::close(descriptor_);
        throw;
    }
}

OutputFolder::~OutputFolder() {
    ::close(descriptor_);
}

fs::path OutputFolder::settingsIn(const fs::path& folder) {
    return resolved(folder) / settingsName;
}

fs::path OutputFolder::checkpointIn(const fs::path& folder) {
    return resolved(folder) / "training.checkpoint";
}

}  // namespace keel::tuning
