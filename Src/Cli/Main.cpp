#include <cstdio>
#include <exception>
#include <new>
#include <string>

#include "Cli/Commands.h"
#include "Cli/Output.h"

int main(int argc, char** argv) try {
    const auto parsed = keel::cli::parseArguments(argc, argv);
    if (const int* status = std::get_if<int>(&parsed)) return *status;
    keel::cli::runCommand(std::get<keel::cli::Arguments>(parsed));
    return 0;
} catch (const keel::cli::ReportedFailure& failure) {
    return failure.status;
} catch (const std::bad_alloc&) {
    std::fputs("keel: the host is out of memory\n", stderr);
    return 1;
} catch (const std::exception& error) {
    keel::cli::printMessage(std::string{"keel: "} + error.what());
    return 1;
}
