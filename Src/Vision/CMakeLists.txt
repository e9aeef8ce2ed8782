keel_sources(MODULES Vision.ixx SOURCES ImageClassifier.cpp Preprocessing.cpp)
