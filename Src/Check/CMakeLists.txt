keel_sources(keel INTERFACES CheckModel.ixx MODULE_UNITS CheckModel.cpp)
