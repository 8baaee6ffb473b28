//! `why`, on real servers and on what the daemon saw of them. docs/why.md has the longer suites.

mod live;
mod replay;
mod stored;
