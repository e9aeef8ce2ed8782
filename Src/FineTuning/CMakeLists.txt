keel_sources(keel-training INTERFACES Keel.FineTuning.ixx)
