//! Real PgBouncers in front of a real server.

mod admission;
mod keeping;
mod large_nodes;
mod site;
mod trouble;
