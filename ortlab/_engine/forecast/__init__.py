"""Works out from the tape of a step how much memory it needs under any recompute choice."""
