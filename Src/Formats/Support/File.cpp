#include "Formats/Support/File.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "Formats/Support/OpenFolder.h"
#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

std::string lastError() {
    return std::generic_category().message(errno);
}

/// Runs a read call until no signal interrupts it, and returns its byte count.
std::size_t readSome(const std::filesystem::path& path, const auto& call) {
    while (true) {
        if (const ssize_t count = call(); count >= 0) return static_cast<std::size_t>(count);
        if (errno != EINTR) fail(path, "cannot be read: " + lastError());
    }
}

}  // namespace

void fail(const std::filesystem::path& path, const std::string& problem) {
    throw std::runtime_error(path.string() + ": " + problem);
}

std::string quote(std::string_view text) {
    constexpr std::size_t longest = 200;
    return "'" + repairUtf8(text.substr(0, longest)) + (text.size() > longest ? "...'" : "'");
}

bool isListed(const std::filesystem::path& path) {
    std::error_code ignored;
    return exists(symlink_status(path, ignored));
}

bool isFolder(const std::filesystem::path& path) {
    std::error_code ignored;
    return is_directory(path, ignored);
}

bool isReadable(const std::filesystem::path& path) {
    return ::faccessat(AT_FDCWD, path.c_str(), R_OK, AT_EACCESS) == 0;
}

std::vector<std::filesystem::directory_entry> listFolder(const std::filesystem::path& folder) try {
    std::vector<std::filesystem::directory_entry> entries{std::filesystem::directory_iterator{folder}, {}};
    std::ranges::sort(entries, {}, [](const auto& entry) -> const std::string& { return entry.path().native(); });
    return entries;
} catch (const std::filesystem::filesystem_error& error) {
    fail(folder, "cannot be listed: " + error.code().message());
}

void requireRealFile(const std::filesystem::path& path, std::string_view start) {
    const std::size_t first = start.find_first_not_of(" \t\r\n");
    if (first == std::string_view::npos) fail(path, "is empty; download it again");
    start.remove_prefix(first);
    if (start.starts_with("version https://git-lfs")) {
        fail(path, "is a Git LFS pointer, not the file itself; run 'git lfs pull' in its folder");
    }
    for (const std::string_view tag : {"<!DOCTYPE", "<!doctype", "<html", "<HTML", "<?xml"}) {
        if (start.starts_with(tag)) fail(path, "is a web page, not the file itself; download it again");
    }
}

File::File(std::filesystem::path path) : path_(std::move(path)) {
    if (isFolder(path_) && isReadable(path_)) fail(path_, "is a folder, not a file");
    // Standard input may be a socket, or another user's pipe, and those cannot be opened by name.
    descriptor_ =
        path_ == "/dev/stdin" ? ::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor_ >= 0) {
        opened_ = version();
        return;
    }
    if (errno != ENOENT) fail(path_, "cannot be opened: " + lastError());
    fail(path_,
         isListed(path_) ? "is a link to a file that is missing; copy a cached model with 'cp -rL'" : "no such file");
}

File::~File() {
    ::close(descriptor_);
}

std::uint64_t File::size() const {
    const off_t end = ::lseek(descriptor_, 0, SEEK_END);
    if (end < 0) fail(path_, "is not a regular file: " + lastError());
    ::lseek(descriptor_, 0, SEEK_SET);
    return static_cast<std::uint64_t>(end);
}

void File::readAt(std::uint64_t offset, std::span<std::byte> bytes) const {
    while (!bytes.empty()) {
        const std::size_t count = readSome(
            path_, [&] { return ::pread(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset)); });
        if (count == 0) fail(path_, "has shrunk since it was opened: nothing at byte " + std::to_string(offset));
        offset += count;
        bytes = bytes.subspan(count);
    }
    if (version() != opened_) fail(path_, "has changed since it was opened; try again once it is written");
}

std::size_t File::appendTo(std::string& bytes, std::size_t most) const {
    const std::size_t start = bytes.size();
    bytes.resize(start + most);
    const std::size_t count = readSome(path_, [&] { return ::read(descriptor_, &bytes[start], most); });
    bytes.resize(start + count);
    return count;
}

bool File::hasInputWithin(std::chrono::milliseconds time) const {
    pollfd input{.fd = descriptor_, .events = POLLIN};
    return ::poll(&input, 1, static_cast<int>(time.count())) > 0;
}

void File::requireAtMost(std::uint64_t maxBytes, std::uint64_t bytesRead) const {
    const std::uint64_t count = std::max<std::uint64_t>(opened_.bytes, bytesRead);
    if (count <= maxBytes) return;
    fail(path_, "has at least " + std::to_string(count) + " bytes, and the limit is " + std::to_string(maxBytes));
}

std::string File::readToEnd(std::uint64_t maxBytes) const {
    constexpr std::size_t pieceBytes = 16384;
    requireAtMost(maxBytes);
    std::string bytes;
    while (appendTo(bytes, pieceBytes) > 0) requireAtMost(maxBytes, bytes.size());
    return bytes;
}

File::Version File::version() const {
    struct stat status{};
    ::fstat(descriptor_, &status);
    return {status.st_size,
            std::chrono::seconds{status.st_mtim.tv_sec} + std::chrono::nanoseconds{status.st_mtim.tv_nsec}};
}

PendingFile::PendingFile(std::filesystem::path path) : path_(std::move(path)) {
    if (isFolder(path_)) fail(path_, "is a folder, not a file");
    // Renaming would put a file in the place of a pipe or a device.
    if (std::error_code ignored; is_other(path_, ignored)) fail(path_, "is not a regular file");

    // mkstemp would ignore the umask, and leave a file that only its owner can read.
    temporary_ = path_.parent_path() / (".keel-" + std::to_string(std::random_device{}()) + ".partial");
    descriptor_ = ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor_ < 0) failToWrite();
}

PendingFile::~PendingFile() {
    ::close(descriptor_);
    if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void PendingFile::append(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
        const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
        if (count < 0 && errno != EINTR) failToWrite();
        if (count > 0) bytes = bytes.subspan(static_cast<std::size_t>(count));
    }
}

void PendingFile::commit() {
    const OpenFolder folder{path_};
    if (::fsync(descriptor_) != 0 || std::rename(temporary_.c_str(), path_.c_str()) != 0) failToWrite();
    temporary_.clear();
    folder.sync();
}

void PendingFile::failToWrite() const {
    fail(path_, "cannot be written: " + lastError());
}

}  // namespace keel::formats
