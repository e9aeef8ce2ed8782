// The processor time that structured output takes on the host: to compile a format, and for each token's mask.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <exception>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

import Keel.Chat;
import Keel.Formats;
import Keel.Models;

using namespace keel;

namespace {

struct Case {
    const char* name;
    OutputFormat format;
    std::string answer;
};

std::vector<Case> cases() {
    const std::string prose =
        "The harbour lies at the head of a long bay, sheltered by hills on three sides, and ships have called there "
        "for "
        "centuries.";
    const std::string record = R"({"name": "Nagasaki", "berths": 34, "depth": 12.5, "kind": "port", )"
                               R"("tags": ["bay", "old town"], "summary": ")" +
                               prose + "\"}";
    const std::string schema = R"({"type": "object", "required": ["name", "kind"], "properties": {
        "name": {"type": "string", "minLength": 1}, "berths": {"type": "integer", "minimum": 0, "maximum": 500},
        "depth": {"type": "number"}, "kind": {"enum": ["port", "anchorage"]},
        "tags": {"type": "array", "items": {"type": "string"}}, "summary": {"type": "string", "maxLength": 500}}})";
    std::string records = '[' + record;
    for (int i = 1; i < 50; ++i) records += ", " + record;
    return {
        {"any object", OutputFormat::jsonObject(), record},
        {"a record", OutputFormat::jsonSchema(schema), record},
        {"50 records", OutputFormat::jsonSchema(R"({"type": "array", "items": )" + schema + "}"), records + ']'},
        {"formats",
         OutputFormat::jsonSchema(
             R"({"prefixItems": [{"format": "date-time"}, {"format": "email"}, {"format": "uri"}]})"),
         R"(["2024-02-29T10:00:00Z", "harbour.master@example.org", "https://example.org/ports/nagasaki"])"},
        {"a regex", OutputFormat::regex(R"([A-Z][a-z ,]+\.)"), prose},
        {"128 letters", OutputFormat::regex(".{1,128}"), prose},
    };
}

double microsecondsOf(const auto& work) {
    const auto now = [] {
        timespec time{};
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
        return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
    };
    const auto start = now();
    work();
    return std::chrono::duration<double, std::micro>(now() - start).count();
}

}  // namespace

int main(int argc, char** argv) try {
    if (argc != 2) {
        std::fputs("usage: keel-bench-masks FOLDER\n", stderr);
        return 2;
    }
    const Tokenizer tokenizer(argv[1]);
    const auto stopId = static_cast<std::int32_t>(tokenizer.size());
    const GrammarCompiler compiler(tokenizer, stopId + 1, {&stopId, 1});
    const double tables = microsecondsOf([&] { compiler.compile(OutputFormat::regex("a")); });
    std::printf("%d tokens, tables in %.0f ms\n%-12s %10s %8s %8s\n", stopId, tables / 1000, "format", "compile ms",
                "mean us", "p99 us");

    for (const Case& each : cases()) {
        TokenMask mask;
        const double compiling = microsecondsOf([&] { mask = compiler.compile(each.format); });
        std::vector<std::int32_t> ids = tokenizer.encode(each.answer, {.addSpecialTokens = false});
        ids.push_back(stopId);
        std::vector<double> times;
        std::vector<std::uint32_t> allowed(static_cast<std::size_t>(stopId / 32 + 1));
        while (times.size() < 5000) {
            for (std::size_t i = 0; i < ids.size(); ++i) {
                std::ranges::fill(allowed, ~0U);
                times.push_back(microsecondsOf([&] { mask(std::span(ids).first(i), allowed); }));
                if ((allowed[static_cast<std::size_t>(ids[i] / 32)] >> ids[i] % 32 & 1) == 0) {
                    throw std::runtime_error("the mask did not allow the answer");
                }
            }
        }
        std::ranges::sort(times);
        const double mean = std::reduce(times.begin(), times.end()) / static_cast<double>(times.size());
        std::printf("%-12s %10.0f %8.0f %8.0f\n", each.name, compiling / 1000, mean, times[times.size() * 99 / 100]);
    }
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
