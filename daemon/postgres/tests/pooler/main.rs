//! Real PgBouncers in front of a real server.

mod admission;
mod keeping;
mod site;
