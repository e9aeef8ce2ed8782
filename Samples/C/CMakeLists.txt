enable_language(C)

# Each sample is also a test, which passes if its output matches.
function(keel_c_sample name source library expected)
    add_executable(sample-c-${name} ${source})
    target_link_libraries(sample-c-${name} PRIVATE ${library})
    target_compile_options(sample-c-${name} PRIVATE -Wall -Wextra -Wpedantic)
    set_target_properties(sample-c-${name} PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF)
    keel_enable_warnings(sample-c-${name})
    add_test(NAME sample-c-${name} COMMAND sample-c-${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(sample-c-${name} PROPERTIES
        PASS_REGULAR_EXPRESSION "${expected}" SKIP_REGULAR_EXPRESSION "nor a model in the Hugging Face cache")
endfunction()

keel_c_sample(fetch Fetch.c Keel::C "batch 0: 2 images of 16 x 24 x 3, labels 0 0.*batch 2: .*labels 2 0")
keel_c_sample(feed Feed.c Keel::C "1 2 3 0.*4 5 6 7.*8 9.*refused: .*rank")
keel_c_sample(generate Generate.c Keel::C "^It was a fine morning, and the two young ladies.*24 tokens")
keel_c_sample(chat Chat.c Keel::C "Paris")
keel_c_sample(embed Embed.c Keel::C "^1\\.000  How do.*\n0\\.[0-9]+  A heavy")
keel_c_sample(classify Classify.c Keel::C "wide.jpg: class [0-9]+, with probability 0\\.")
keel_c_sample(network Network.c Keel::C "nearest centres: 1 and 2")
keel_c_sample(train Train.c Keel::C "intercept 3.00, slope 2.00")
keel_c_sample(dali Dali.c Keel::Dali "sample 0: 1 0 255.*sample 1: 3 128")
# This is what it prints with DALI's own library.
keel_c_sample(dali-newer DaliNewer.c Keel::Dali
    "^26 x 37, HWC, sum 368687\nDALI_ERROR_INVALID_OPERATION\n34 x 25, HWC, sum 327575\n$")
