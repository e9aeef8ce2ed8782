target_sources(keel-tests PRIVATE FileTests.cpp OrderTests.cpp)

