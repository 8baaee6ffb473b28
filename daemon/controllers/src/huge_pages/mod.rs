//! Puts a running server's shared memory on transparent huge pages.

mod inspect;

pub use self::inspect::inspect;
