//! Limits that keep one client, or one stuck operation, from holding up the rest.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, send};

/// How long a client may take over its request, and again over our reply.
pub const CLIENT_PATIENCE: Duration = Duration::from_secs(3);
/// Out of descriptors, `accept` would fail in a busy loop.
pub const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A bounded number of threads.
pub struct BoundedThreads {
    name: &'static str,
    most: usize,
    working: Arc<AtomicUsize>,
}

struct Place(Arc<AtomicUsize>);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl BoundedThreads {
    pub fn new(name: &'static str, most: usize) -> Self {
        Self { name, most, working: Arc::default() }
    }

    /// Starts `work` unless the crew is full.
    pub fn try_spawn(&self, work: impl FnOnce() + Send + 'static) -> bool {
        let others = self.working.fetch_add(1, Ordering::Relaxed);
        let place = Place(self.working.clone());
        let job = move || {
            work();
            drop(place);
        };
        others < self.most && thread::Builder::new().name(self.name.into()).spawn(job).is_ok()
    }
}

/// Reads up to and including `end`. The time limit covers the whole message, so a client
/// gains nothing by sending it a byte at a time.
pub fn read_message(
    mut stream: impl Read + AsFd,
    end: &[u8],
    most_bytes: usize,
) -> io::Result<Vec<u8>> {
    let deadline = Instant::now() + CLIENT_PATIENCE;
    let mut message = Vec::new();
    let mut chunk = [0; 4096];
    loop {
        wait_until_ready(&stream, PollFlags::POLLIN, deadline)?;
        let count = stream.read(&mut chunk)?;
        let searched = message.len().saturating_sub(end.len());
        message.extend(&chunk[..count]);
        let found = message[searched..].windows(end.len()).position(|window| window == end);
        match found.map(|at| searched + at + end.len()) {
            Some(length) if length <= most_bytes => {
                message.truncate(length);
                return Ok(message);
            }
            _ if message.len() > most_bytes => {
                return Err(io::Error::other(format!("it is longer than {most_bytes} bytes")));
            }
            _ if count == 0 => return Err(ErrorKind::UnexpectedEof.into()),
            _ => {}
        }
    }
}

pub fn write_message(stream: impl AsFd, mut message: &[u8]) -> io::Result<()> {
    let deadline = Instant::now() + CLIENT_PATIENCE;
    while !message.is_empty() {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        match send(stream.as_fd().as_raw_fd(), message, flags) {
            Err(Errno::EAGAIN) => wait_until_ready(&stream, PollFlags::POLLOUT, deadline)?,
            sent => message = &message[sent?..],
        }
    }
    Ok(())
}

fn wait_until_ready(stream: &impl AsFd, event: PollFlags, deadline: Instant) -> io::Result<()> {
    loop {
        let left = deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
        let timeout = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(stream.as_fd(), event)], timeout) {
            Ok(0) => return Err(ErrorKind::TimedOut.into()),
            Err(Errno::EINTR) => {}
            ready => return Ok(ready.map(drop)?),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;
    use std::sync::mpsc;

    use super::*;

    fn read(sent: &[u8], most_bytes: usize) -> io::Result<Vec<u8>> {
        let (mut client, server) = UnixStream::pair()?;
        client.write_all(sent)?;
        drop(client);
        read_message(server, b"\r\n", most_bytes)
    }

    #[test]
    fn a_message_ends_at_its_mark_even_across_reads() {
        let long = [&[b'x'; 4095][..], b"\r\n"].concat();
        assert_eq!(read(&[&long[..], b"more"].concat(), 4097).unwrap(), long);
        assert!(read(&long, 4096).unwrap_err().to_string().contains("longer than"));
        assert_eq!(read(b"cut", 10).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }

    #[test]
    fn a_full_crew_takes_no_more() {
        let threads = BoundedThreads::new("test", 1);
        let (_release, held) = mpsc::channel::<()>();
        assert!(threads.try_spawn(move || _ = held.recv()));
        assert!(!threads.try_spawn(|| {}));
    }
}
