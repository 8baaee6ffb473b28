//! Host tuning, on made-up and captured trees. The lab runs it on real kernels.

mod captures;
mod clusters;
mod fake;
mod loading;
mod memory;
mod settings;
mod spellings;
mod topology;
mod tuned;
mod undo;
