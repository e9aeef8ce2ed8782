module;

#include <filesystem>
#include <string>

export module Keel.Formats:TextFile;

export namespace keel {

/// The text of a file or pipe, as valid UTF-8. A byte order mark is dropped, and UTF-16 that has one is converted.
/// Line ends stay as they are. The error for any other encoding gives the offset of the first bad byte.
std::string readTextFile(const std::filesystem::path& path);

}  // namespace keel
