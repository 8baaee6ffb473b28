//! The host: its topology, its policy files, and its settings with their undo journal.
