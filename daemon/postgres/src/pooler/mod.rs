//! One PgBouncer a node.
