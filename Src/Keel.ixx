/// All of Keel. Put standard includes ahead of the import.
export module Keel;

export import Keel.Chat;
export import Keel.Check;
export import Keel.Compute;
export import Keel.Devices;
export import Keel.FineTuning;
export import Keel.Formats;
export import Keel.Graph;
export import Keel.Models;
export import Keel.Operations;
export import Keel.Pipeline;
export import Keel.Ranks;
export import Keel.Training;
export import Keel.Vision;
