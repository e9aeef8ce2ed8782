find_package(Catch2 3 REQUIRED)
include(Catch)

add_executable(keel-tests Support/Files.cpp)
target_include_directories(keel-tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(keel-tests PRIVATE KEEL_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(keel-tests PRIVATE Keel::Keel Catch2::Catch2WithMain)
keel_enable_warnings(keel-tests)

add_subdirectory(Formats)
add_subdirectory(Devices/Cpu)

catch_discover_tests(keel-tests DISCOVERY_MODE PRE_TEST)
