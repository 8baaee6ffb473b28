//! What benchmark runs and wait samples mean.
