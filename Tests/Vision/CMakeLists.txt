target_sources(keel-tests PRIVATE ImageClassifierTests.cpp PreprocessingTests.cpp)
