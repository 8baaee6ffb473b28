//! Poolers as their clients meet them, behind a real daemon.

mod as_direct;
mod keeper;
mod pooled;
mod upgrade;
