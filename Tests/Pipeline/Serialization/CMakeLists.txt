target_sources(keel-tests PRIVATE InterchangeTests.cpp RestoreTests.cpp WireTests.cpp)
target_link_libraries(keel-tests PRIVATE ZLIB::ZLIB)
