# Templates
target_sources(keel-tests PRIVATE ConversationTests.cpp QuotingTests.cpp TemplateLimitTests.cpp TemplateTests.cpp)

# Structured output and tool calls
target_sources(keel-tests PRIVATE GrammarTests.cpp ReplyParserTests.cpp ToolCallTests.cpp)
add_executable(keel-test-sampler SampleAnswers.cpp)
target_link_libraries(keel-test-sampler PRIVATE Keel::Chat nlohmann_json::nlohmann_json)
set_target_properties(keel-test-sampler PROPERTIES CXX_SCAN_FOR_MODULES OFF)
keel_enable_warnings(keel-test-sampler)
keel_python_test(keel-answers-validate jsonschema
    ${CMAKE_CURRENT_SOURCE_DIR}/check_answers.py $<TARGET_FILE:keel-test-sampler>)

# The service
target_sources(keel-tests PRIVATE ServiceTests.cpp)
