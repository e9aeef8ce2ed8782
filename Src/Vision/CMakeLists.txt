keel_sources(MODULES Vision.ixx)
