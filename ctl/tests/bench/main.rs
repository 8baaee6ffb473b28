//! `bench` and `waits`, with real servers, pgbench and daemons.

mod live;
mod saved;
mod site;
