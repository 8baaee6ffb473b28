//! Where backends and shared memory should be.
