#include <unistd.h>

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstdio>
#include <string>
#include <string_view>
#include <thread>

#include "Formats/Editing.h"
#include "Support/Files.h"

import Keel.Formats;

namespace keel::test {
namespace {

using namespace std::string_view_literals;

std::string readAsText(std::string_view bytes) {
    const TemporaryFolder folder;
    writeFile(folder / "text.txt", bytes);
    return readTextFile(folder / "text.txt");
}

TEST_CASE("Text reads the same however it was saved", "[formats][text]") {
    const std::string text = "é 船\r\n🚢\n\r";
    CHECK(readAsText(text) == text);
    CHECK(readAsText("\uFEFF" + text) == text);
    CHECK(readAsText(utf16Bytes(u"\uFEFFé 船\r\n🚢\n\r")) == text);
    CHECK(readAsText(utf16Bytes(u"\uFEFFé 船\r\n🚢\n\r", true)) == text);
    CHECK(readAsText("").empty());
    CHECK(readAsText("\xFF\xFE").empty());
    CHECK(readAsText("a\uFEFFb") == "a\uFEFFb");
}

TEST_CASE("Invalid UTF-8 is refused with its offset", "[formats][text]") {
    // Latin-1, cut off, a stray continuation, three overlong forms, a surrogate, and past U+10FFFF.
    const std::string bad = GENERATE("\xE9t", "\xE6\xAD", "\x80", "\xC0\xAF", "\xE0\x9F\xBF", "\xF0\x8F\xBF\xBF",
                                     "\xED\xA0\x80", "\xF4\x90\x80\x80");
    CHECK_THROWS_WITH(readAsText("né " + bad), says("text.txt: is not valid UTF-8 at byte 4"));
    CHECK_THROWS_WITH(readAsText("\uFEFFné " + bad), says("at byte 7"));
}

TEST_CASE("Other encodings are named", "[formats][text]") {
    CHECK_THROWS_WITH(readAsText(utf16Bytes(u"Hello")), says("UTF-16 with no byte order mark"));
    CHECK_THROWS_WITH(readAsText(utf16Bytes(u"Hello", true)), says("UTF-16 with no byte order mark"));
    CHECK_THROWS_WITH(readAsText(utf16Bytes(u"Киль лодки")), says("UTF-16 with no byte order mark"));
    CHECK_THROWS_WITH(readAsText("a\nb\0c"sv), says("line 2 has a NUL byte"));
    CHECK_THROWS_WITH(readAsText("\xFF\xFE\0\0H\0\0\0"sv), says("UTF-32"));
    CHECK_THROWS_WITH(readAsText("\xFF\xFEH\0i"sv), says("ends in the middle of a character"));
    CHECK_THROWS_WITH(readAsText("\xFF\xFEH\0\x3D\xD8i\0"sv), says("not valid UTF-16 at byte 4"));
}

TEST_CASE("Text can come from a pipe", "[formats][text]") {
    std::array<int, 2> ends{};
    REQUIRE(pipe(ends.data()) == 0);
    const std::string text(300'000, 'x');  // More than a pipe holds.
    std::jthread writer{[&] {
        dprintf(ends[1], "%s", text.c_str());
        close(ends[1]);
    }};
    CHECK(readTextFile("/dev/fd/" + std::to_string(ends[0])) == text);
    close(ends[0]);
}

TEST_CASE("A path that is no text file says what it is", "[formats][text]") {
    const TemporaryFolder folder;
    CHECK_THROWS_WITH(readTextFile(folder / "absent.txt"), says("absent.txt: no such file"));
    CHECK_THROWS_WITH(readTextFile(folder.path()), says("is a folder"));
}

}  // namespace
}  // namespace keel::test
