target_sources(keel-tests PRIVATE
    DataTests.cpp FineTunerTests.cpp LargeDataTests.cpp ModelTrainerTests.cpp RankTests.cpp SweepTests.cpp)
if(KEEL_BUILD_PROGRAMS)
    target_sources(keel-tests PRIVATE OwnFamilyTests.cpp)
endif()
