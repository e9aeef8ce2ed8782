set(sources DamageTests.cpp DecoderTests.cpp FormatTests.cpp RegionTests.cpp)
target_sources(keel-tests PRIVATE ${sources} ${PROJECT_SOURCE_DIR}/Benchmarks/Photographs.cpp)
target_link_libraries(keel-tests PRIVATE libjpeg-turbo::turbojpeg ZLIB::ZLIB)
set_source_files_properties(${sources} TARGET_DIRECTORY keel-tests PROPERTIES
    INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/Benchmarks)
