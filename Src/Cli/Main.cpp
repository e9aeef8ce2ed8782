#include <exception>
#include <variant>

#include "Cli/Commands.h"
#include "Cli/Output.h"

int main(int argc, char** argv) try {
    const auto parsed = keel::cli::parseArguments(argc, argv);
    if (const int* status = std::get_if<int>(&parsed)) return *status;
    keel::cli::runCommand(std::get<keel::cli::Arguments>(parsed));
    return 0;
} catch (const keel::cli::ReportedFailure& failure) {
    return failure.status;
} catch (const std::exception& error) {
    keel::cli::printFailure(error);
    return 1;
}
