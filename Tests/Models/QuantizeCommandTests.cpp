// keel quantize, run as a user would.

#include <cstddef>
#include <nlohmann/json.hpp>
#include <string>

#include "Support/Checks.h"
#include "Support/Files.h"
#include "Support/Programs.h"

using namespace keel::test;
using Catch::Matchers::ContainsSubstring;
using nlohmann::json;

TEST_CASE("keel quantize writes a folder that runs as the original does, in the memory stated", "[cli][stored]") {
    const std::string model = sourcePath("Models/keel-tiny");
    const TemporaryFolder folder;
    const json written = resultOf({"quantize", model, "--weights", "int4", "--output", folder / "small/."});
    CHECK(written["bytes"] < written["originalBytes"].get<std::size_t>() / 2);
    const json generated = resultOf({"generate", folder / "small", "--prompt", "It is", "--temperature", "0"});
    CHECK(generated["ids"] ==
          resultOf({"generate", model, "--weights", "int4", "--prompt", "It is", "--temperature", "0"})["ids"]);
    const json stated = resultOf({"footprint", folder / "small"});
    CHECK(stated["total"] == generated["allocatedBytes"]);
    CHECK(stated["storedQuantization"] == "compressed-tensors");
    CHECK_THAT(runProgram("keel", {"footprint", folder / "small"}).output,
               ContainsSubstring("compressed-tensors as stored"));
}
