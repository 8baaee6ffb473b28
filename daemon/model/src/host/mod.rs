//! Host settings: what a policy wants, and the plan that gets there.
