target_sources(keel-tests PRIVATE WireTests.cpp)
