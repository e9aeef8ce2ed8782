/// From a graph of operators, through a plan that states its memory, to a network that runs.
export module Keel.Graph;

export import Keel.Compute;

export import :Backward;
export import :Footprint;
export import :Graph;
export import :HostElement;
export import :Network;
export import :Parameters;
export import :Plan;
export import :Weights;
