find_package(Python3 3.11 QUIET COMPONENTS Interpreter)
if(NOT Python3_FOUND)
    message(STATUS "Found no Python, so keel serve goes untested")
    return()
endif()

add_test(NAME keel-serve COMMAND sh -c [["$0" -c 'import jsonschema, openai, pytest' || exit 77; exec "$0" "$@"]]
    ${Python3_EXECUTABLE} -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
add_test(NAME keel-serve-soak COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/soak.py 3)
set_tests_properties(keel-serve keel-serve-soak PROPERTIES
    ENVIRONMENT KEEL_PROGRAM=$<TARGET_FILE:keel-cli> SKIP_RETURN_CODE 77 TIMEOUT 600)
