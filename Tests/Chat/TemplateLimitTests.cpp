#include <ctime>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Chat/Templates.h"
#include "Support/Checks.h"

import Keel.Chat;
import Keel.Formats;

namespace keel::test {
namespace {

std::string render(const std::string& source) {
    const ChatFolder folder;
    return ChatTemplate{folder.path(), source}.render({{"user", "Hello"}}).text;
}

/// Sets n.x again and again.
std::string growing(const std::string& start, const std::string& step, int times = 100'000) {
    return "{% set n = namespace(x=" + start + ") %}{% for i in range(" + std::to_string(times) +
           ") %}{% set n.x = " + step + " %}{% endfor %}";
}

TEST_CASE("A template that would take too much time, memory or stack is refused", "[chat][template][limits]") {
    const std::string large = "{% set s = 'a' * 1000000 %}";
    const std::vector<std::pair<std::string, std::string>> cases{
        {std::string((1 << 20) + 1, 'a'), "longer than 1048576 bytes"},
        {"{{ " + repeated("(", 100'000) + repeated(")", 100'000) + " }}", "nested more than 200 deep"},
        {"{{ " + repeated("not ", 100'000) + " }}", "nested more than 200 deep"},
        {"{{ " + repeated("-", 100'000) + " }}", "nested more than 200 deep"},
        {"{{ a" + repeated(".b", 100'000) + " }}", "nested more than 200 deep"},
        {"{{ 1" + repeated("+1", 100'000) + " }}", "nested more than 200 deep"},
        {repeated("{% if 1 %}", 10'000), "nested more than 200 deep"},
        {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "1000 levels of recursion"},
        {"{% macro m(a=m()) %}{% endmacro %}{{ m() }}", "1000 levels of recursion"},
        {"{% for i in [1] recursive %}{{ loop([1]) }}{% endfor %}", "1000 levels of recursion"},
        {"{% set n = namespace() %}{% set n.x = n %}{{ n }}", "1000 levels of recursion"},
        {growing("1", "[n.x]"), "200 nested values"},
        {growing("1", "namespace(x={'a': n.x}.get)"), "200 nested values"},
        {growing("1", "[n.x, n.x]", 100) + "{{ n.x|tojson }}", "steps"},
        {"{% set r = range(100000) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps"},
        {large + growing("1", "'b' in s"), "steps"},
        {large + growing("1", "s|length"), "steps"},
        {large + "{{ s.rfind(s[:500000] + 'b') }}", "steps"},
        {"{{ [1] * 10 ** 12 }}", "limit of"},
        {"{{ 'a' * 10 ** 9 }}", "limit of"},
        {"{{ '%999999999999s' % 1 }}", "limit of"},
        {large + "{{ s|join(s) }}", "limit of"},
        {growing("'a'", "n.x + n.x"), "limit of"},
        {"{{ range(10 ** 9)|length }}", "100000 in a range"},
    };
    for (const auto& [source, words] : cases) {
        CAPTURE(source.substr(0, 120));
        CHECK_REFUSED(render(source), std::invalid_argument, words);
    }
}

TEST_CASE("A long conversation buys a template more steps, but no more text or memory", "[chat][template][limits]") {
    const ChatFolder folder;
    const Conversation conversation{{"user", std::string(4 << 20, 'a')}};
    const auto refuses = [&](const std::string& expression, const std::string& words) {
        const ChatTemplate chat{folder.path(), "{% set s = messages[0].content %}{{ " + expression + " }}"};
        CHECK_REFUSED(chat.render(conversation), std::invalid_argument, words);
    };
    refuses("s * 17", "64 MiB of text");
    refuses("(s * 5)|list", "512 MiB of memory");
}

TEST_CASE("A long chain of namespaces is destroyed without recursion", "[chat][template][limits]") {
    CHECK(
        render("{% set n = namespace(last=namespace()) %}{% set first = n.last %}{% for i in range(100000) %}"
               "{% set last = n.last %}{% set last.next = namespace() %}{% set n.last = last.next %}{% endfor %}ok") ==
        "ok");
}

TEST_CASE("A conversation renders in linear time, though its template keeps adding to one string",
          "[chat][template][scaling]") {
    const ChatFolder folder;
    const ChatTemplate chat{folder.path(), readChatFile("tools.jinja")};
    const auto timeFor = [&](int messages) {
        Conversation conversation;
        for (int i = 0; i < messages; ++i) conversation.add({i % 2 == 0 ? "user" : "assistant", repeated("é, ", 250)});
        const std::clock_t start = std::clock();
        CHECK(chat.render(conversation).quoted.size() == conversation.messages().size());
        return std::clock() - start;
    };
    CHECK(timeFor(10'000) < 30 * timeFor(1'000));
}

}  // namespace
}  // namespace keel::test
