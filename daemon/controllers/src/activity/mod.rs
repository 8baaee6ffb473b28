//! The one feed of what a server's processes are doing. It changes nothing.

mod feed;

pub use self::feed::Feed;
