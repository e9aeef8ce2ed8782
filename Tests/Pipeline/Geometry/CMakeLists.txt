target_sources(keel-tests PRIVATE GeometryTests.cpp ResNetPipelineTests.cpp)
set_source_files_properties(ResNetPipelineTests.cpp TARGET_DIRECTORY keel-tests PROPERTIES
    INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/Benchmarks)
