//! Reads and writes one kernel setting, and names the reason when the kernel refuses.

use nix::libc;
use numasteer_linux::tuning::Root;
use numasteer_linux::{Error, Result};
use numasteer_model::host::journal::{State, twin_file};
use numasteer_model::host::value::normalise;

pub(super) const DEBUGFS: &str = "sys/kernel/debug";

pub(super) fn value(root: &Root, path: &str) -> Result<String> {
    root.read(path).map(|content| normalise(&content))
}

/// The write that would bring the setting back to how it is now.
pub(super) fn state(root: &Root, path: &str) -> Result<State> {
    let read = |path: &str| Ok(State { path: path.into(), value: value(root, path)? });
    let Some(twin) = twin_file(path).filter(|twin| root.exists(twin)) else { return read(path) };
    let (size, ratio) = if path.ends_with("bytes") { (path, &*twin) } else { (&*twin, path) };
    read(size).and_then(|size| if size.value == "0" { read(ratio) } else { Ok(size) })
}

/// Writes, and fails unless the kernel then shows the same.
pub(super) fn put(root: &Root, wanted: &State) -> Result<()> {
    let State { path, value } = wanted;
    root.write(path, value)?;
    if let Some(size) = twin_file(path).filter(|twin| twin.ends_with("bytes"))
        && state(root, path)?.path == size
    {
        if root.is_live() {
            // The kernel drops the size only when the ratio changes, which 0 over 0 does not.
            root.write(path, "1").and_then(|()| root.write(path, value))?;
        } else {
            // No kernel stands behind a captured tree to do it.
            root.write(&size, "0")?;
        }
    }
    let shown = self::value(root, path)?;
    if numasteer_model::host::value::same(&shown, value) {
        return Ok(());
    }
    let why = format!("the kernel took `{value}` but shows `{shown}`");
    Err(Error::invalid(root.path(path).display(), why))
}

/// The permission that is missing, if that is why a read or a write of `path` failed.
pub(super) fn missing_permission(root: &Root, path: &str, error: &Error) -> Option<String> {
    let cause = &error.cause;
    match cause.raw_os_error()? {
        libc::EROFS => Some(read_only(path)),
        libc::EPERM if path.starts_with(DEBUGFS) && lockdown(root).is_some() => lockdown(root),
        libc::EACCES if !nix::unistd::geteuid().is_root() => {
            Some(format!("/{path} needs root: {cause}"))
        }
        libc::EACCES => {
            Some(format!("the mode of /{path} or a security module forbids it: {cause}"))
        }
        libc::EPERM | libc::ENOSYS => Some(format!(
            "/{path} needs CAP_SYS_ADMIN, or seccomp or a security module forbids it: {cause}"
        )),
        _ => None,
    }
}

pub(super) fn read_only(path: &str) -> String {
    format!("/{path} is on a read-only mount (a container, or ProtectKernelTunables=)")
}

pub(super) fn lockdown(root: &Root) -> Option<String> {
    let mode = value(root, "sys/kernel/security/lockdown").ok().filter(|mode| mode != "none")?;
    Some(format!("the kernel is locked down ({mode}, as under Secure Boot), which closes debugfs"))
}
