target_sources(keel-tests PRIVATE DataTests.cpp FineTunerTests.cpp ModelTrainerTests.cpp SweepTests.cpp)
if(KEEL_BUILD_PROGRAMS)
    target_sources(keel-tests PRIVATE OwnFamilyTests.cpp)
endif()
