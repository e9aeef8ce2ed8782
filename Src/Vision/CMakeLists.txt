keel_sources(keel
    INTERFACES ImageClassifier.ixx
    MODULE_UNITS ImageClassifier.cpp
    SOURCES Preprocessing.cpp)
