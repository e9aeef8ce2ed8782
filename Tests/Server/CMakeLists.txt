keel_pytest(keel-serve ${CMAKE_CURRENT_SOURCE_DIR} jsonschema openai)
add_test(NAME keel-serve-soak COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/soak.py 3)
set_tests_properties(keel-serve-soak PROPERTIES
    ENVIRONMENT KEEL_PROGRAM=$<TARGET_FILE:keel-cli> SKIP_RETURN_CODE 77 TIMEOUT 600)
