#include "Ranks/Mpi/Library.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "Common/Format.h"

namespace keel::mpi {
namespace {

/// Those that suit the launcher come first. Debian and Cray have names of their own for MPICH.
std::vector<std::string> libraryNames() {
    std::vector<std::string> names{"libmpi.so.40", "libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12"};
    if (std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) return {names.front()};
    if (std::getenv("PMI_SIZE") != nullptr) std::ranges::rotate(names, names.begin() + 1);
    return names;
}

/// The lib/ beside the first mpiexec on the path, which the loader need not know. Empty if there is none.
std::filesystem::path launchersFolder() {
    const char* const path = std::getenv("PATH");
    std::istringstream folders{path != nullptr ? path : ""};
    for (std::string folder; std::getline(folders, folder, ':');) {
        std::error_code ignored;
        if (folder.starts_with('/') && std::filesystem::exists(folder + "/mpiexec", ignored)) return folder + "/../lib";
    }
    return {};
}

void* alreadyLoaded() {
    for (const std::string& name : libraryNames()) {
        if (void* const found = dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD)) return found;
    }
    return nullptr;
}

bool isLinkedIn() {
    return dlsym(RTLD_DEFAULT, "MPI_Init_thread") != nullptr;
}

void* load() {
    // A program that is linked to Open MPI has its own copies of the predefined handles.
    if (isLinkedIn()) return RTLD_DEFAULT;
    if (void* const found = alreadyLoaded()) return found;

    std::vector<std::string> files;
    if (const char* const chosen = std::getenv("KEEL_MPI_LIBRARY")) {
        files = {chosen};
    } else {
        const std::filesystem::path folder = launchersFolder();
        for (const std::string& name : libraryNames()) {
            if (!folder.empty()) files.push_back(folder / name);
            files.push_back(name);
        }
    }
    std::string reasons;
    for (const std::string& file : files) {
        if (void* const found = dlopen(file.c_str(), RTLD_NOW)) return found;
        reasons += formatted("\n  {}", dlerror());
    }
    throw std::runtime_error(formatted(
        "ranks in several processes need Open MPI or MPICH. Name its library in KEEL_MPI_LIBRARY:{}", reasons));
}

}  // namespace

Library::Library() : loaded_(load()) {
    if (dlsym(loaded_, "ompi_mpi_comm_world") != nullptr) {
        const auto handleOf = [this](const char* name) { return reinterpret_cast<Handle>(find(name)); };
        world = handleOf("ompi_mpi_comm_world");
        self = handleOf("ompi_mpi_comm_self");
        byte = handleOf("ompi_mpi_byte");
        errorsReturn = handleOf("ompi_mpi_errors_return");
    } else if (dlsym(loaded_, "MPIR_Dup_fn") != nullptr) {  // What MPI_COMM_DUP_FN is in MPICH's ABI.
        world = 0x44000000;
        self = 0x44000001;
        byte = 0x4c00010d;
        errorsReturn = 0x54000001;
        handleBytes_ = sizeof(int);
    } else {
        throw std::runtime_error("the MPI library is not Open MPI, and does not have MPICH's ABI");
    }
}

void* Library::find(const char* function) const {
    if (void* const found = dlsym(loaded_, function)) return found;
    throw std::runtime_error(formatted("the MPI library is too old: it lacks {}", function));
}

Handle Library::handleAt(const void* address) const noexcept {
    Handle handle = 0;
    std::memcpy(&handle, address, handleBytes_);
    return handle;
}

const Library& library() {
    static const Library loaded;
    return loaded;
}

bool isLoaded() {
    return isLinkedIn() || alreadyLoaded() != nullptr;
}

void check(int status) {
    if (status == 0) return;
    std::array<char, 1024> text{};
    int length = 0;
    KEEL_MPI(MPI_Error_string)(status, text.data(), &length);
    throw std::runtime_error(formatted("MPI reports: {}", text.data()));
}

}  // namespace keel::mpi
