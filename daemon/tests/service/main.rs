//! The real daemon, driven by the real `numasteerctl`. It always runs with `--no-host`.

mod adjusting;
mod control;
mod engine;
mod history;
mod metrics;
mod starting;
mod warnings;
