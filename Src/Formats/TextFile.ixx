module;

#include <filesystem>
#include <string>

export module Keel.Formats:TextFile;

export namespace keel {

/// The text of a file or pipe, as valid UTF-8. A byte order mark is dropped, and UTF-16 that has one is converted.
/// Line ends stay as they are. Any other encoding is an error that says where, and so is a NUL byte.
std::string readTextFile(const std::filesystem::path& path);

}  // namespace keel
