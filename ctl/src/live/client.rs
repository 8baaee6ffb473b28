//! One request to the daemon, and its reply.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use numasteer_model::protocol::{self, Envelope, MAX_REQUEST_BYTES, RefusalKind, Request};
use serde::de::DeserializeOwned;

use crate::CommonOptions;
use crate::failure::BadInput;

const MAX_REPLY_BYTES: u64 = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(10);

/// Asks the daemon, which must be running. `T` is the reply type that [`Request`] names.
pub(crate) fn call<T: DeserializeOwned>(socket: &Path, request: &Request) -> anyhow::Result<T> {
    send(socket, &request.clone().into())?.ok_or_else(|| not_running(socket))
}

/// The same, about the cluster that `--cluster` names.
pub(crate) fn ask<T: DeserializeOwned>(
    options: &CommonOptions,
    request: Request,
) -> anyhow::Result<T> {
    ask_if_running(options, request)?.ok_or_else(|| not_running(&options.socket))
}

pub(crate) fn ask_if_running<T: DeserializeOwned>(
    options: &CommonOptions,
    request: Request,
) -> anyhow::Result<Option<T>> {
    send(&options.socket, &Envelope { cluster: options.cluster.clone(), request })
}

pub(crate) fn call_if_running<T: DeserializeOwned>(
    socket: &Path,
    request: &Request,
) -> anyhow::Result<Option<T>> {
    send(socket, &request.clone().into())
}

pub(crate) fn not_running(socket: &Path) -> anyhow::Error {
    let socket = socket.display();
    anyhow!(
        "numasteerd is not running at {socket} (see `systemctl status numasteer`, or give --socket)"
    )
}

/// Gives `None` only when no daemon listens at `socket`; any other trouble is an error.
pub(crate) fn send<T: DeserializeOwned>(
    socket: &Path,
    call: &Envelope,
) -> anyhow::Result<Option<T>> {
    let line = call.encode()?;
    if line.len() > MAX_REQUEST_BYTES {
        bail!(BadInput(format!("the request is longer than {MAX_REQUEST_BYTES} bytes")));
    }
    let Some(stream) = connect(socket)? else { return Ok(None) };
    // A change, such as stopping a large server, takes as long as it takes.
    let reply = exchange(&stream, &line, call.request.only_reads().then_some(PATIENCE))
        .with_context(|| format!("no reply from numasteerd at {}", socket.display()))?;
    protocol::decode_reply(&reply).map(Some).map_err(|refusal| match refusal.kind {
        RefusalKind::BadInput => BadInput(refusal.message).into(),
        _ => refusal.into(),
    })
}

fn connect(socket: &Path) -> anyhow::Result<Option<UnixStream>> {
    match UnixStream::connect(socket) {
        Ok(stream) => Ok(Some(stream)),
        Err(error) => match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Ok(None),
            ErrorKind::PermissionDenied => bail!(
                "{}: permission denied; run as root, or join the numasteer group to read",
                socket.display()
            ),
            _ => Err(error).with_context(|| socket.display().to_string()),
        },
    }
}

fn exchange(
    mut stream: &UnixStream,
    line: &[u8],
    patience: Option<Duration>,
) -> anyhow::Result<Vec<u8>> {
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.set_read_timeout(patience)?;
    // A daemon that turns us away closes early; its reason is still there to be read.
    let sent = stream.write_all(line);
    let mut reply = Vec::new();
    match BufReader::new(stream.take(MAX_REPLY_BYTES)).read_until(b'\n', &mut reply) {
        Ok(_) if reply.ends_with(b"\n") => Ok(reply),
        Ok(_) => Err(sent.map_or_else(Into::into, |()| anyhow!("it closed the connection"))),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("it was silent for {} s", PATIENCE.as_secs())
        }
        Err(error) => Err(error.into()),
    }
}
