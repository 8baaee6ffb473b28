//! The control socket. Each connection has a thread of its own, from a bounded crew.

mod access;
mod audit;

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt, lchown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, bail};
use nix::unistd::Gid;
use numasteer_linux::steering::container::FileId;
use numasteer_model::protocol::{self, Envelope, MAX_REQUEST_BYTES, Refusal, RefusalKind};
use serde_json::Value;

pub use self::access::readers_group;
use self::access::{Access, Peer, READERS};
use crate::clients::{self, ACCEPT_RETRY, BoundedThreads};
use crate::daemon::Daemon;

const MOST_CLIENTS: usize = 32;

/// The bound socket; its file goes when this is dropped.
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
    file: FileId,
    readers: Option<Gid>,
}

impl Socket {
    pub fn bind(path: &Path) -> anyhow::Result<Self> {
        Self::create(path).with_context(|| format!("control socket {}", path.display()))
    }

    fn create(path: &Path) -> anyhow::Result<Self> {
        if let Some(dir) = path.parent() {
            DirBuilder::new().recursive(true).mode(0o755).create(dir)?;
        }
        remove_stale(path)?;
        let listener = UnixListener::bind(path)?;
        let readers =
            access::readers_group().filter(|gid| lchown(path, None, Some(gid.as_raw())).is_ok());
        let mode = if readers.is_some() { 0o660 } else { 0o600 };
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        Ok(Self { listener, path: path.into(), file: FileId::of(path)?, readers })
    }

    pub fn serve(&self, daemon: Arc<Daemon>) -> io::Result<()> {
        let (listener, readers) = (self.listener.try_clone()?, self.readers);
        let work = move || accept_all(&listener, readers, &daemon);
        thread::Builder::new().name("control".into()).spawn(work).map(drop)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Somebody may have put another file there since.
        if FileId::of(&self.path).is_ok_and(|file| file == self.file) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn remove_stale(path: &Path) -> anyhow::Result<()> {
    let Ok(entry) = fs::symlink_metadata(path) else { return Ok(()) };
    if !entry.file_type().is_socket() {
        bail!("something that is not a socket is in the way");
    }
    match UnixStream::connect(path) {
        Ok(_) => bail!("another program listens there"),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(fs::remove_file(path)?),
        Err(error) => Err(error.into()),
    }
}

fn accept_all(listener: &UnixListener, readers: Option<Gid>, daemon: &Arc<Daemon>) {
    // Two crews, so that readers can never crowd out an operator.
    let [operators, watchers] =
        ["operator", "reader"].map(|name| BoundedThreads::new(name, MOST_CLIENTS));
    for accepted in listener.incoming() {
        let Ok(stream) = accepted.map(Arc::new) else {
            thread::sleep(ACCEPT_RETRY);
            continue;
        };
        let Ok(peer) = Peer::of(&stream, readers) else { continue };
        let threads = match peer.access {
            Access::Change => &operators,
            Access::Read => &watchers,
            Access::Nothing => {
                let why = format!("permission denied; run as root, or join the {READERS} group");
                reply(&stream, Err(RefusalKind::Denied.because(why)));
                continue;
            }
        };
        let (client, daemon) = (stream.clone(), daemon.clone());
        if !threads.try_spawn(move || reply(&client, answer(&client, peer, &daemon))) {
            reply(&stream, Err(RefusalKind::Busy.because("too many clients; try again")));
        }
    }
}

fn answer(stream: &UnixStream, peer: Peer, daemon: &Daemon) -> Result<Value, Refusal> {
    let line = clients::read_message(stream, b"\n", MAX_REQUEST_BYTES)
        .map_err(|error| RefusalKind::BadInput.because(format!("bad request: {error}")))?;
    let call = Envelope::decode(&line)?;
    if call.request.only_reads() {
        return daemon.answer(call);
    } else if peer.access != Access::Change {
        let why = "permission denied; only root and the daemon's own user may change things";
        return Err(RefusalKind::Denied.because(why));
    }
    let (outcome, uid) = (daemon.answer(call.clone()), peer.uid.as_raw());
    let Some(command) = audit::describe(&call, outcome.is_ok()) else { return outcome };
    daemon.note_change();
    match &outcome {
        Ok(_) => log::info!(event = "request", peer_uid = uid; "user {uid} asked: {command}"),
        Err(why) => {
            log::warn!(event = "refusal", peer_uid = uid; "user {uid} asked: {command}: {why}")
        }
    }
    outcome
}

fn reply(stream: &UnixStream, outcome: Result<Value, Refusal>) {
    // A client that has gone, or does not read, loses only its own reply.
    if let Ok(line) = protocol::encode_reply(outcome) {
        let _ = clients::write_message(stream, &line);
    }
}
