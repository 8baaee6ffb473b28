//! A process that may be in a container: its pid there, and its files as we can reach them.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat, readlinkat};
use nix::sys::stat::Mode;
use nix::unistd::{Gid, Uid};
use numasteer_model::Pid;

use super::process;
use crate::{Context, Error, Result};

/// A file whatever its path, which a bind mount does not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    pub fn of(path: impl AsRef<Path>) -> Result<Self> {
        let about = fs::metadata(&path).at(&path)?;
        Ok(Self { device: about.dev(), inode: about.ino() })
    }
}

/// False if either is out of reach.
pub fn is_same_file(one: impl AsRef<Path>, other: impl AsRef<Path>) -> bool {
    matches!((FileId::of(one), FileId::of(other)), (Ok(one), Ok(other)) if one == other)
}

/// Why [`process::all`] may leave out processes of this machine.
pub fn blind_spot() -> Option<&'static str> {
    /// The kernel's `PROC_PID_INIT_INO`.
    const FIRST_NAMESPACE: u64 = 0xEFFF_FFFC;
    if fs::metadata("/proc/self/ns/pid").is_ok_and(|ours| ours.ino() != FIRST_NAMESPACE) {
        return Some("processes outside this pid namespace are hidden");
    }
    process::stat(Pid(1)).is_err().then_some("/proc hides processes from this user")
}

/// What /proc/PID/status says of who a process is.
#[derive(Clone, Debug, PartialEq)]
pub struct Names {
    pub command: String,
    /// What `getpid` gives it, and so what it writes in a lock file.
    pub own_pid: Pid,
    /// Whether it is in a pid namespace below ours.
    pub is_nested: bool,
    pub group: Gid,
}

pub fn names(pid: Pid) -> Result<Names> {
    parse_names(pid, &process::read(pid, "status")?)
        .ok_or_else(|| Error::invalid(process::path(pid, "status").display(), "unexpected format"))
}

fn parse_names(pid: Pid, status: &str) -> Option<Names> {
    let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name));
    let inner = field("NSpid:").and_then(|pids| pids.split_whitespace().skip(1).last());
    Some(Names {
        command: field("Name:")?.trim().into(),
        own_pid: inner.map_or(Some(pid), |inner| inner.parse().ok().map(Pid))?,
        is_nested: inner.is_some(),
        group: Gid::from_raw(field("Gid:")?.split_whitespace().next()?.parse().ok()?),
    })
}

/// What the process calls the user whom we call `uid`; `None` for one outside its user namespace.
pub fn own_uid(pid: Pid, uid: Uid) -> Option<Uid> {
    match is_same_file(process::path(pid, "ns/user"), "/proc/self/ns/user") {
        true => Some(uid),
        false => mapped(&process::read(pid, "uid_map").ok()?, uid),
    }
}

fn mapped(uid_map: &str, uid: Uid) -> Option<Uid> {
    uid_map.lines().find_map(|line| {
        let mut numbers = line.split_whitespace().map(|number| number.parse::<u32>().ok());
        let (inside, outside, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        let offset = uid.as_raw().checked_sub(outside).filter(|offset| *offset < count)?;
        inside.checked_add(offset).map(Uid::from_raw)
    })
}

/// Whether its root directory is ours, so that its programs and users are this host's.
pub fn shares_our_root(pid: Pid) -> bool {
    is_same_file(process::path(pid, "root"), "/")
}

/// A path of ours to what the process calls `path`: the same path where that leads to the same
/// file, and otherwise one under /proc/PID/root with no link in it.
pub fn reach(pid: Pid, path: &Path) -> Result<PathBuf> {
    let root = process::path(pid, "root");
    let (found, plain) = resolve(&root, path).at(path)?;
    Ok(if is_same_file(by_descriptor(&found), path) { path.into() } else { root.join(plain) })
}

/// Opens for reading the plain file that the process calls `path`.
pub fn open_file(pid: Pid, path: &Path) -> Result<File> {
    let (found, _) = resolve(&process::path(pid, "root"), path).at(path)?;
    if !fs::metadata(by_descriptor(&found)).at(path)?.is_file() {
        return Err(Error::invalid(path.display(), "not a plain file"));
    }
    File::open(by_descriptor(&found)).at(path)
}

fn by_descriptor(file: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Follows `path` as a process confined to `root` would; the kernel would take an absolute link
/// to our own root. `openat2` can do this, but systemd's `RestrictSUIDSGID` forbids that call.
fn resolve(root: &Path, path: &Path) -> io::Result<(OwnedFd, PathBuf)> {
    const MOST_LINKS: u32 = 40;
    let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
    let top = open(root, flags, Mode::empty())?;
    let mut walked: Vec<(OwnedFd, OsString)> = Vec::new();
    let mut ahead: Vec<OsString> = path.iter().rev().map(OsString::from).collect();
    let mut links = 0;
    while let Some(name) = ahead.pop() {
        match name.to_str() {
            Some("/") => walked.clear(),
            Some("..") => drop(walked.pop()),
            Some(".") => {}
            _ => {
                let dir = walked.last().map_or(&top, |(dir, _)| dir);
                let next = openat(dir, &*name, flags | OFlag::O_NOFOLLOW, Mode::empty())?;
                match readlinkat(&next, "") {
                    Ok(_) if links == MOST_LINKS => return Err(Errno::ELOOP.into()),
                    Ok(target) => {
                        links += 1;
                        ahead.extend(Path::new(&target).iter().rev().map(OsString::from));
                    }
                    Err(_) => walked.push((next, name)),
                }
            }
        }
    }
    let plain = walked.iter().map(|(_, name)| name).collect();
    Ok((walked.pop().map_or(top, |(file, _)| file), plain))
}

/// Our own path to its working directory, such as the source of a container's volume, or failing
/// that /proc/PID/cwd.
pub fn working_dir(pid: Pid) -> Result<PathBuf> {
    let link = process::path(pid, "cwd");
    let theirs = fs::read_link(&link).at(&link)?;
    if is_same_file(&theirs, &link) {
        return Ok(theirs);
    }
    Ok(traced(pid, &theirs, &link).unwrap_or(link))
}

/// Our own path to a file that is mounted into the process's root as `path`.
pub(super) fn source_of(pid: Pid, path: &Path) -> Option<PathBuf> {
    traced(pid, path, &reach(pid, path).ok()?)
}

fn traced(pid: Pid, theirs: &Path, same_as: &Path) -> Option<PathBuf> {
    let table = |pid| process::read(pid, "mountinfo").ok();
    let places = same_place(theirs, &table(pid)?, &table(Pid(std::process::id()))?);
    places.into_iter().find(|ours| is_same_file(ours, same_as))
}

/// Where a path under the mount table `inside` may be under `outside`.
fn same_place(path: &Path, inside: &str, outside: &str) -> Vec<PathBuf> {
    fn mounts(table: &str) -> impl Iterator<Item = (&str, PathBuf, PathBuf)> {
        table.lines().filter_map(|line| {
            let mut fields = line.split(' ').skip(2);
            let device = fields.next()?;
            let mut path = || Some(PathBuf::from(fields.next()?.replace("\\040", " ")));
            Some((device, path()?, path()?))
        })
    }
    let mut places = Vec::new();
    for (device, subtree, point) in mounts(inside) {
        let Ok(rest) = path.strip_prefix(&point) else { continue };
        let on_device = subtree.join(rest);
        places.extend(mounts(outside).filter(|mount| mount.0 == device).filter_map(
            |(_, subtree, point)| {
                Some(point.join(on_device.strip_prefix(subtree).ok()?).components().collect())
            },
        ));
    }
    places
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_innermost_pid_is_its_own() {
        let status = |pids: &str| format!("Name:\tpostgres\nGid:\t70\t70\t70\t70\nNSpid:{pids}\n");
        let nested = parse_names(Pid(900), &status("\t900\t12\t1")).unwrap();
        assert_eq!((nested.own_pid, nested.is_nested, nested.group.as_raw()), (Pid(1), true, 70));
        let plain = parse_names(Pid(900), &status("\t900")).unwrap();
        assert_eq!((plain.own_pid, plain.is_nested), (Pid(900), false));
    }

    #[test]
    fn a_rootless_containers_user_has_another_number_inside() {
        let inside =
            |uid| mapped("0 1000 1\n   1 100000 65536\n", Uid::from_raw(uid)).map(Uid::as_raw);
        assert_eq!([1000, 100_998, 165_536, 0].map(inside), [Some(0), Some(999), None, None]);
    }

    #[test]
    fn no_link_leads_out_of_the_root() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().join("root");
        fs::create_dir_all(root.join("run/postgresql")).unwrap();
        fs::create_dir(root.join("var")).unwrap();
        fs::write(dir.path().join("outside"), "").unwrap();
        symlink("/run", root.join("var/run")).unwrap();
        symlink("../outside", root.join("up")).unwrap();
        symlink(dir.path().join("outside"), root.join("absolute")).unwrap();
        symlink("circle", root.join("circle")).unwrap();
        let plain = |path: &str| resolve(&root, path.as_ref()).ok().map(|(_, plain)| plain);
        assert_eq!(plain("/../var/run/postgresql"), Some("run/postgresql".into()));
        assert_eq!(["/up", "/absolute", "/circle"].map(plain), [None, None, None]);
    }

    #[test]
    fn a_volume_is_traced_to_its_source() {
        let inside = "7 1 0:50 / / rw - overlay overlay rw\n\
                      8 7 8:17 /volumes/my\\040db /var/lib/pg rw - xfs /dev/sdb1 rw";
        let outside = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 8:17 / /srv rw - xfs /dev/sdb1 rw";
        let places = same_place("/var/lib/pg/data".as_ref(), inside, outside);
        assert_eq!(places, [PathBuf::from("/srv/volumes/my db/data")]);
    }
}
