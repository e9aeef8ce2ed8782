find_package(ZLIB REQUIRED)

# Compiled in every build, so that it keeps up with the library.
add_library(keel-fuzz-targets OBJECT
    Mutator.cpp QuantizedTargets.cpp ReplyTargets.cpp Targets.cpp TrainingTargets.cpp ../Support/Files.cpp)
target_include_directories(keel-fuzz-targets PRIVATE ..)
target_compile_definitions(keel-fuzz-targets PRIVATE KEEL_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(keel-fuzz-targets PUBLIC
    Keel::Keel Keel::Training nlohmann_json::nlohmann_json simdutf::simdutf ZLIB::ZLIB)
keel_enable_warnings(keel-fuzz-targets)

if(KEEL_BUILD_FUZZER)
    add_executable(keel-fuzz)
    target_link_libraries(keel-fuzz PRIVATE keel-fuzz-targets)
    target_link_options(keel-fuzz PRIVATE -fsanitize=fuzzer -static-libsan)
endif()
