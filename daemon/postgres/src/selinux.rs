//! Labelling the directories that we make for a server.
//!
//! systemd starts a distribution's `postgres` in the domain `postgresql_t`, for us as for the
//! distribution's own unit. That domain may use only files of its own types.

use std::ffi::OsStr;
use std::path::Path;

use crate::service;

#[derive(Clone, Copy)]
pub enum Label {
    Data,
    Sockets,
}

/// What is made in `dir` inherits the label. A policy that lacks the type does not confine the
/// server either, so a failure is only logged.
pub fn label(dir: &Path, label: Label) {
    let is_enabled = Path::new("/sys/fs/selinux/enforce").exists();
    if is_enabled
        && service::under_systemd()
        && let Err(why) = service::run_unconfined(None, &command(dir, label))
    {
        log::warn!("cannot label {} for SELinux: {why}", dir.display());
    }
}

fn command(dir: &Path, label: Label) -> Vec<&OsStr> {
    let kind = match label {
        Label::Data => "--type=postgresql_db_t",
        Label::Sockets => "--type=postgresql_var_run_t",
    };
    let words = ["chcon", "--no-dereference", kind, "--"].map(OsStr::new);
    words.into_iter().chain([dir.as_os_str()]).collect()
}
