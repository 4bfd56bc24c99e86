"""`fit` as an analysis that owners verify. See Note [Verified analyses]."""
