# Each sample is also a test, which passes if its output matches.
function(keel_sample name source expected)
    add_executable(sample-${name} ${source})
    target_link_libraries(sample-${name} PRIVATE Keel::Keel)
    keel_enable_warnings(sample-${name})
    add_test(NAME sample-${name} COMMAND sample-${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(sample-${name} PROPERTIES PASS_REGULAR_EXPRESSION ${expected})
endfunction()

keel_sample(context Context.cpp "draws: 0\\.[45].*4001 bytes")
keel_sample(classifier Classifier.cpp "probability 0\\.[01].*allocated")
keel_sample(generate Generate.cpp " (the|her|she) .* (and|of|to) .*\n$")
