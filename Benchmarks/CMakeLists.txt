add_executable(keel-bench Main.cpp Decoders.cpp GeneralRows.cpp ModelRows.cpp Photographs.cpp PipelineRows.cpp
    OperatorRows.cpp ResNetRows.cpp)
target_link_libraries(keel-bench PRIVATE Keel::Keel CLI11::CLI11 nlohmann_json::nlohmann_json libjpeg-turbo::turbojpeg)
keel_enable_warnings(keel-bench)
keel_precompile(keel-bench nlohmann/json.hpp)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS efficientnet.pb)
file(READ efficientnet.pb bytes HEX)
string(REGEX REPLACE "(..)" "\\\\x\\1" bytes ${bytes})
file(CONFIGURE OUTPUT Generated/EfficientNet.h CONTENT "inline constexpr char efficientNetBytes[] = \"${bytes}\";\n")
target_include_directories(keel-bench SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/Generated)

if(KEEL_HAS_CUDA)
    target_sources(keel-bench PRIVATE Ceilings.cu EncoderRows.cpp FamilyRows.cpp HistogramRows.cpp KernelRows.cpp
        LoadRows.cpp RankRows.cpp ScratchpadRows.cpp ServingRows.cpp TrainingRows.cpp)
    target_link_libraries(keel-bench PRIVATE CUDA::cublasLt histogram)

    # The peers read the same files.
    file(GLOB shapes CONFIGURE_DEPENDS Shapes/*.json)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shapes})
    set(header "#pragma once\n")
    foreach(shape IN LISTS shapes)
        cmake_path(GET shape STEM LAST_ONLY name)
        string(MAKE_C_IDENTIFIER shape_${name} name)
        file(READ ${shape} json)
        string(APPEND header "inline constexpr const char* ${name} = R\"(${json})\";\n")
    endforeach()
    file(CONFIGURE OUTPUT Generated/Shapes.h CONTENT "${header}")
endif()

add_executable(keel-bench-tokenizer TokenizerMain.cpp)
target_link_libraries(keel-bench-tokenizer PRIVATE Keel::Keel nlohmann_json::nlohmann_json)
keel_enable_warnings(keel-bench-tokenizer)

add_executable(keel-bench-masks MaskMain.cpp)
target_link_libraries(keel-bench-masks PRIVATE Keel::Chat)
keel_enable_warnings(keel-bench-masks)

add_executable(keel-bench-from-scratch FromScratchMain.cpp)
target_link_libraries(keel-bench-from-scratch PRIVATE Keel::Training nlohmann_json::nlohmann_json)
keel_enable_warnings(keel-bench-from-scratch)
