//! The control protocol between `numasteerctl` and the daemon.
