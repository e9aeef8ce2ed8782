target_sources(keel-tests PRIVATE ArithmeticTests.cpp NormalizeTests.cpp RandomTests.cpp StoredCaseTests.cpp)
