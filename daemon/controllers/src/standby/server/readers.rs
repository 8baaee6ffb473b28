//! The way for a reader to the copy on its node.
//!
//! `reads/nodeN` in the primary's state directory looks like a socket directory of the primary's.
//! While a standby on node N is fit, the socket in it is a link to the standby's. Otherwise there is
//! none, and libpq goes on to the next host in the list: the primary.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use numasteer_linux::{Context, durable};
use numasteer_model::NodeId;
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::{Error, Result};

use super::{Primary, connection_string};

/// In the standby's state directory: a link that every one of its entrances leads through.
const GATE: &str = "readers";

pub(super) fn socket_in(dir: &Path, port: u16) -> PathBuf {
    dir.join(format!(".s.PGSQL.{port}"))
}

/// Fails if libpq could not connect to a socket in `dir`. It would silently try the next host.
pub(super) fn check_length(dir: &Path, port: u16) -> Result<()> {
    const LONGEST: usize = 107;
    let socket = socket_in(dir, port);
    match socket.as_os_str().len() {
        ..=LONGEST => Ok(()),
        length => Err(Error::Refused(format!(
            "the socket path {} is too long: it has {length} bytes, and the limit is {LONGEST}; \
             shorten the cluster's name or the state directory's",
            socket.display()
        ))),
    }
}

/// Fails if no reader could ever come in.
pub fn check_entrance(primary: &Primary, primarys_dir: &Path) -> Result<()> {
    check_length(&primarys_dir.join("reads/node0"), primary.server.port)
}

/// Makes the entrance for readers on `node`, which leads nowhere until [`admit`] is called, and
/// returns their connection string.
pub fn entrance(
    primary: &Primary,
    primarys_dir: &Path,
    state_dir: &Path,
    node: NodeId,
) -> Result<String> {
    let reads = primarys_dir.join("reads");
    let dir = reads.join(format!("node{node}"));
    check_length(&dir, primary.server.port)?;
    if dir.as_os_str().as_encoded_bytes().contains(&b',') {
        return Err(Error::Refused(format!("libpq would split {} at its comma", dir.display())));
    }
    for dir in [&reads, &dir] {
        fs::create_dir_all(dir)
            .and_then(|()| fs::set_permissions(dir, Permissions::from_mode(0o755)))
            .at(dir)?;
    }
    let (gate, port) = (state_dir.join(GATE), primary.server.port);
    for other in fs::read_dir(&reads).at(&reads)?.flatten() {
        let socket = socket_in(&other.path(), port);
        if other.path() != dir && fs::read_link(&socket).is_ok_and(|target| target == gate) {
            durable::remove(&socket)?;
        }
    }
    link(&socket_in(&dir, port), &gate)?;
    let hosts = format!("{},{}", dir.display(), primary.host);
    Ok(connection_string(&[("host", &hosts), ("port", &port.to_string())]))
}

pub fn admit(state_dir: &Path, standby: &Postmaster) -> Result<()> {
    link(&state_dir.join(GATE), &socket_in(&standby.socket_dir, standby.port))
}

/// Sends new readers to the primary. Sessions that are open go on.
pub fn withdraw(state_dir: &Path) -> Result<()> {
    let gate = state_dir.join(GATE);
    if gate.is_symlink() { Ok(durable::remove(&gate)?) } else { Ok(()) }
}

fn link(path: &Path, target: &Path) -> Result<()> {
    if fs::read_link(path).is_ok_and(|present| present == target) {
        return Ok(());
    }
    durable::remove(path)?;
    Ok(symlink(target, path).at(path)?)
}
