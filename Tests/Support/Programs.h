#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

namespace keel::test {

struct Outcome {
    int status = -1;  ///< If a signal ended the program, 128 more than its number, as in a shell.
    std::string output;
    std::string messages;
};

/// Runs a program from the folder that the tests are in. Its output goes to `output` if that is a descriptor.
Outcome runProgram(const std::string& name, std::vector<std::string> arguments, int output = -1,
                   const std::function<void(pid_t)>& meanwhile = {});

}  // namespace keel::test
