keel_sources(keel-core INTERFACES Collectives.ixx Communicator.ixx Groups.ixx Keel.Ranks.ixx)
