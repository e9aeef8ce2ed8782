target_sources(keel-tests PRIVATE DaliCaseTests.cpp DaliErrorTests.cpp DaliNewerTests.cpp
    DaliReportTests.cpp DaliTests.cpp EncoderTests.cpp
    FineTuningTests.cpp ModelTests.cpp NetworkTests.cpp PipelineLimitTests.cpp PipelineTests.cpp ServiceTests.cpp StatusTests.cpp
    TrainerTests.cpp)
if(KEEL_HAS_CUDA)
    target_sources(keel-tests PRIVATE StreamTests.cpp)
endif()
target_link_libraries(keel-tests PRIVATE Keel::C Keel::Dali)
add_dependencies(keel-tests histogram-plugin)

# Each library has its own copy of Keel, which must not meet the others in a process.
foreach(library IN ITEMS keel-c keel-dali)
    add_test(NAME ${library}-exports COMMAND ${CMAKE_NM} --dynamic --defined-only $<TARGET_FILE:${library}>)
    set_tests_properties(${library}-exports PROPERTIES
        PASS_REGULAR_EXPRESSION " T (keel|dali)Free" FAIL_REGULAR_EXPRESSION " [B-Za-z] ([^dk_]|keel_|_[^_])")
endforeach()
