target_sources(keel-tests PRIVATE PreprocessingTests.cpp)
