//! TCP ports for servers that tests start.

use std::net::TcpListener;
use std::sync::atomic::{AtomicU32, Ordering};

/// Below the kernel's own range, so that no outgoing connection takes it meanwhile. The next few
/// are not handed out either: poolers take one for each node.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let number = std::process::id() * 37 + TAKEN.fetch_add(1, Ordering::Relaxed);
        let port = 10_000 + (number % 2_500) as u16 * 8;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}
