/// Several devices at work on one model. Each is a rank, and has a context of its own.
export module Keel.Ranks;

export import Keel.Graph;

export import :Collectives;
export import :Communicator;
export import :Groups;
