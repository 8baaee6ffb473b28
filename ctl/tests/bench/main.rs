//! `bench` and `waits`, with real servers, pgbench and daemons.

mod live;
mod readme;
mod saved;
mod site;
mod trial;
