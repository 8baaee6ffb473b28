//! Running processes: where they run, what they touch, and where their pages are.
