/// From a graph of operators, through a plan that states its memory, to a network that runs.
export module Keel.Graph;

export import Keel.Compute;

export import :Builder;
export import :Footprint;
export import :Network;
export import :Plan;
