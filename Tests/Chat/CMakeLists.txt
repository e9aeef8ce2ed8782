# Templates
target_sources(keel-tests PRIVATE ConversationTests.cpp QuotingTests.cpp TemplateLimitTests.cpp TemplateTests.cpp)

# Structured output and tool calls
target_sources(keel-tests PRIVATE GrammarTests.cpp ReplyParserTests.cpp ToolCallTests.cpp)
add_executable(keel-test-sampler SampleAnswers.cpp)
target_link_libraries(keel-test-sampler PRIVATE Keel::Chat nlohmann_json::nlohmann_json)
set_target_properties(keel-test-sampler PROPERTIES CXX_SCAN_FOR_MODULES OFF)
keel_enable_warnings(keel-test-sampler)
find_package(Python3 3.11 QUIET COMPONENTS Interpreter)
if(Python3_FOUND)
    add_test(NAME keel-answers-validate COMMAND sh -c [["$0" -c 'import jsonschema' || exit 77; exec "$0" "$@"]]
        ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/check_answers.py $<TARGET_FILE:keel-test-sampler>)
    set_tests_properties(keel-answers-validate PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
else()
    message(STATUS "Found no Python, so sampled answers go unchecked")
endif()

# The service
target_sources(keel-tests PRIVATE ServiceTests.cpp)
