set(sources DamageTests.cpp DecoderTests.cpp FormatTests.cpp)
target_sources(keel-tests PRIVATE ${sources} ${PROJECT_SOURCE_DIR}/Benchmarks/Photographs.cpp)
target_link_libraries(keel-tests PRIVATE libjpeg-turbo::turbojpeg ZLIB::ZLIB)
set_source_files_properties(${sources} TARGET_DIRECTORY keel-tests PROPERTIES
    COMPILE_DEFINITIONS KEEL_HAS_NVJPEG=$<BOOL:${KEEL_HAS_NVJPEG}>
    INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/Benchmarks)

if(KEEL_HAS_NVJPEG)
    target_sources(keel-tests PRIVATE NvjpegFailureTests.cpp)
    set_source_files_properties(NvjpegFailureTests.cpp TARGET_DIRECTORY keel-tests PROPERTIES
        COMPILE_OPTIONS "-isystem;${KEEL_NVJPEG_INCLUDE}")
    keel_wrap(dlopen)
endif()
