target_sources(keel-tests PRIVATE ResizeTests.cpp)
