//! Carries one session between the SQL driver and a socket that we connected ourselves.
//!
//! The driver takes no ready socket, names a database only in UTF-8, and waits for a reply for
//! ever. So it is pointed at a private socket, and its startup packet is replaced with ours.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};
use numasteer_linux::Context;
use postgres::{Client, Config, NoTls};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::Result;

/// Longer than a statement's limit, so that a server which runs gives its own reason.
pub const PATIENCE: Duration = Duration::from_secs(5);
const PROTOCOL_3: [u8; 4] = [0, 3, 0, 0];

pub struct Relay {
    pub server: Socket,
    /// Opens another connection to the same place, for a cancel request.
    pub reconnect: Box<dyn Fn() -> Result<Socket> + Send>,
    pub parameters: Vec<(&'static str, Vec<u8>)>,
    /// Whether silence ends the session after the login too.
    pub is_brief: bool,
}

impl Relay {
    /// `config` gives the driver its role and password.
    pub fn log_in(self, mut config: Config) -> Result<Client> {
        let dir = format!("\0numasteer-{:x}", RandomState::new().hash_one(()));
        let (is_brief, is_timed) = (self.is_brief, Arc::new(AtomicBool::new(true)));
        let start = || {
            let listener = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            listener.bind(&SockAddr::unix(format!("{dir}/.s.PGSQL.1"))?)?;
            listener.set_read_timeout(Some(PATIENCE))?;
            listener.listen(16)?;
            let is_timed = is_timed.clone();
            let thread = std::thread::Builder::new().name("sql relay".into());
            thread.spawn(move || self.carry(&listener, &is_timed))
        };
        start().doing("starting an SQL session")?;
        let client = config.host_path(dir).port(1).connect(NoTls)?;
        is_timed.store(is_brief, Ordering::Relaxed);
        Ok(client)
    }

    fn carry(self, listener: &Socket, is_timed: &AtomicBool) -> io::Result<()> {
        let (driver, _) = loop {
            if let Some(accepted) = accept(listener)? {
                break accepted;
            }
        };
        let (mut driver, mut server) = (&driver, &self.server);
        let mut startup = PROTOCOL_3.to_vec();
        for (name, value) in &self.parameters {
            startup.extend([name.as_bytes(), b"\0", value, b"\0"].concat());
        }
        startup.push(0);
        server.write_all(&with_length(&startup))?;
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, move || {
                let _ = io::copy(&mut driver, &mut server);
                server.shutdown(Shutdown::Both)
            })?;
            let _ = self.pass_replies(driver, listener, is_timed);
            driver.shutdown(Shutdown::Both)
        })
    }

    fn pass_replies(
        &self,
        mut driver: &Socket,
        listener: &Socket,
        is_timed: &AtomicBool,
    ) -> io::Result<()> {
        let patience = PollTimeout::try_from(PATIENCE).unwrap_or(PollTimeout::MAX);
        let mut buffer = vec![0; 32 * 1024];
        loop {
            let mut watched =
                [&self.server, listener].map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN));
            match poll(&mut watched, patience) {
                Ok(0) if is_timed.load(Ordering::Relaxed) => return driver.write_all(&timed_out()),
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
            let [has_reply, has_caller] = watched.map(|it| it.any() == Some(true));
            if has_caller
                && let Ok(Some((_, cancel))) = accept(listener)
                && let Ok(mut server) = (self.reconnect)()
            {
                let _ = server.write_all(&with_length(&cancel));
            }
            if has_reply {
                match (&self.server).read(&mut buffer)? {
                    0 => return Ok(()),
                    length => driver.write_all(&buffer[..length])?,
                }
            }
        }
    }
}

/// A caller and its first packet. Anyone can call an abstract socket; only this process is heard.
fn accept(listener: &Socket) -> io::Result<Option<(Socket, Vec<u8>)>> {
    let (mut caller, _) = listener.accept()?;
    if getsockopt(&caller, sockopt::PeerCredentials)?.pid() as u32 != std::process::id() {
        return Ok(None);
    }
    let mut length = [0; 4];
    caller.read_exact(&mut length)?;
    let mut packet = vec![0; (u32::from_be_bytes(length) as usize).saturating_sub(4)];
    caller.read_exact(&mut packet)?;
    Ok(Some((caller, packet)))
}

fn with_length(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

/// An ErrorResponse, so that the driver has a reason to give.
fn timed_out() -> Vec<u8> {
    let seconds = PATIENCE.as_secs();
    let fields = format!("SFATAL\0C08006\0Mthe server did not answer for {seconds} s\0\0");
    [b"E", &with_length(fields.as_bytes())[..]].concat()
}
