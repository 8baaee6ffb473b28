//! Stock PostgreSQL from the outside: finding, launching and reading it.

pub mod pooler;
