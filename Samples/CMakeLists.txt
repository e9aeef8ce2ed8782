# Adds sources to a target, leaving out the .cu files in a build without CUDA.
function(keel_sample_sources target)
    if(NOT KEEL_HAS_CUDA)
        list(FILTER ARGN EXCLUDE REGEX "\\.cu$")
    endif()
    target_sources(${target} PRIVATE ${ARGN})
    target_link_libraries(${target} PUBLIC Keel::Keel)
    keel_enable_warnings(${target})
endfunction()

# Each sample is also a test, which passes if its output matches.
function(keel_sample name expected)
    add_executable(sample-${name})
    keel_sample_sources(sample-${name} ${ARGN})
    add_test(NAME sample-${name} COMMAND sample-${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(sample-${name} PROPERTIES
        PASS_REGULAR_EXPRESSION "${expected}" SKIP_REGULAR_EXPRESSION "needs a GPU|nor a model in the Hugging Face cache")
endfunction()

# The tests use these two libraries too.
add_library(histogram STATIC)
keel_sample_sources(histogram Histogram/Histogram.cpp Histogram/Simple.cu Histogram/Tuned.cu)
target_include_directories(histogram INTERFACE Histogram)

add_library(histogram-plugin MODULE)
keel_sample_sources(histogram-plugin Histogram/Plugin.cpp)
target_link_libraries(histogram-plugin PRIVATE histogram)
# Its copy of Keel stays its own, whatever the host exports.
target_link_options(histogram-plugin PRIVATE LINKER:--exclude-libs,ALL)

add_library(opt-family STATIC)
keel_sample_sources(opt-family)
target_sources(opt-family PUBLIC FILE_SET CXX_MODULES FILES Family/Opt.ixx)

keel_sample(context "draws: 0\\.[45].*4001 bytes" Context.cpp)
keel_sample(classifier "probability 0\\.[01].*allocated" Classifier.cpp)
keel_sample(convolution "has label [0-9]\n.*allocated" Convolution.cpp)
keel_sample(general "nearest: 3 2 0\n" General.cpp)
keel_sample(train "final loss 0\\.000" Train.cpp)
keel_sample(generate " (the|her|she) .* (and|of|to) .*\n$" Generate.cpp)
keel_sample(chat "Paris.*\"capital\": ?\"" Chat.cpp)
keel_sample(serve "maxTokens.*cancelled.*maxTokens.*prefilled [1-9] of [1-9][0-9].*generator adds" Serve.cpp)
keel_sample(speculate "[0-9]+ of [0-9]+ guesses were right" Speculate.cpp)
keel_sample(adapter "adapted -6\\.39" Adapter.cpp)
keel_sample(fine-tune "The right side is starboard" FineTune.cpp)
keel_sample(embed "^1  How do.*\n0\\.[0-9]+  A heavy.*\n0\\.[0-9]+  The bakery" Embed.cpp)
keel_sample(classify "^(0\\.[0-9]+  class [0-9]+\n)+$" Classify.cpp)
keel_sample(pipeline "ant/.*label 0, class 0 has probability 0\\..*bee/.*label 1" Pipeline.cpp)
keel_sample(formats "3 layers.*pair of 8 tokens, ending in segment 1.*borrowed .2, 3.*batches of 3" Formats.cpp)
target_link_libraries(sample-formats PRIVATE dlpack::dlpack)
keel_sample(family "weights take [0-9.]+ KiB\n77 30 52 63 71 25 77 30 \n" Family/Main.cpp)
target_link_libraries(sample-family PRIVATE opt-family)
keel_sample(operator ": 0 0 5 12.*: 0 0 6 8" Operator/Main.cpp Operator/Polynomial.cu)
keel_sample(histogram ": 2 2 1 1.*: 0 0 0 0.*: 307 307 308 308.* of 150528 values" Histogram/Main.cpp)
target_link_libraries(sample-histogram PRIVATE histogram)
target_compile_definitions(sample-histogram PRIVATE HISTOGRAM_PLUGIN="$<TARGET_FILE:histogram-plugin>")
add_dependencies(sample-histogram histogram-plugin)
if(KEEL_HAS_CUDA)
    keel_sample(host-graph "10000 frames, 0 wrong values, 0 allocations" HostGraph/Main.cpp HostGraph/Kernels.cu)
endif()

# keel-tests runs this one, on images that it makes.
add_executable(sample-train-images)
keel_sample_sources(sample-train-images TrainImages.cpp)
