target_sources(keel-tests PRIVATE AugmentTests.cpp ConditionalTests.cpp)
