target_sources(keel-tests PRIVATE ElementsTests.cpp RearrangeTests.cpp RecordedTests.cpp)
