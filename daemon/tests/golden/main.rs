//! What the last release showed and stored. These tests must pass unchanged.
//!
//! `f60d1af/` was written by that release's own programs:
//!
//! ```sh
//! NUMASTEER_GOLDEN=record NUMASTEER_TEST_BIN_DIR=DIR cargo test --workspace --test golden -- --test-threads 1
//! ```

mod expected;
mod flags;
mod live;
mod stored;
