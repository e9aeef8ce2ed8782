keel_sources(keel-training INTERFACES Keel.Training.ixx)
