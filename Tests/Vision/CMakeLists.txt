target_sources(keel-tests PRIVATE ImageClassifierTests.cpp ImageModelTests.cpp ListImagesTests.cpp PreprocessingTests.cpp)
set_source_files_properties(ImageClassifierTests.cpp TARGET_DIRECTORY keel-tests PROPERTIES
    INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/Benchmarks)
