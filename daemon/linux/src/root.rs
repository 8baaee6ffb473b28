//! The one reader of `sys/` and `proc/`: on the live host, or in a captured tree.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use numasteer_model::Bytes;

use crate::{Context, Error, Result};

/// Far above any kernel file that we read, and a bound on one that never ends.
const LONGEST_FILE: u64 = 1 << 20;

/// Paths given to its methods are relative, such as `proc/meminfo`.
#[derive(Clone, Debug, PartialEq)]
pub struct Root(PathBuf);

impl Root {
    pub fn live() -> Self {
        Self("/".into())
    }

    pub fn at(dir: impl AsRef<Path>) -> Result<Self> {
        let root = Self(dir.as_ref().canonicalize().at(&dir)?);
        if !root.exists("sys") && !root.exists("proc") {
            return Err(Error::invalid(dir.as_ref().display(), "holds neither sys/ nor proc/"));
        }
        Ok(root)
    }

    pub fn is_live(&self) -> bool {
        self.0 == Path::new("/")
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.join(file.trim_start_matches('/'))
    }

    pub fn exists(&self, file: &str) -> bool {
        self.path(file).exists()
    }

    /// Without the white space and NULs around it.
    pub fn read(&self, file: &str) -> Result<String> {
        self.read_start(file, LONGEST_FILE)
    }

    pub(crate) fn read_start(&self, file: &str, bytes: u64) -> Result<String> {
        let text = self.read_exactly(file, bytes)?;
        Ok(text.trim_matches(|c: char| c.is_whitespace() || c == '\0').into())
    }

    pub(crate) fn read_exactly(&self, file: &str, bytes: u64) -> Result<String> {
        let path = self.path(file);
        // Some sysctls give nothing to a second read, so the first must have room for it all.
        let mut content = Vec::with_capacity(4096);
        let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
        opened.and_then(|opened| opened.take(bytes).read_to_end(&mut content)).at(&path)?;
        Ok(String::from_utf8_lossy(&content).into())
    }

    /// As [`parse`](Self::parse), where not knowing is an error.
    pub(crate) fn value<T: FromStr<Err: std::fmt::Display>>(&self, file: &str) -> Result<T> {
        self.read(file)?.parse().map_err(|why| Error::invalid(self.path(file).display(), why))
    }

    /// The sizes in /proc/meminfo, or in a node's, whose lines start with `Node 0`.
    pub(crate) fn meminfo(&self, file: &str) -> BTreeMap<String, Bytes> {
        let size = |line: &str| {
            let (name, value) = line.split_once(':')?;
            Some((name.split_whitespace().last()?.into(), value.parse().ok()?))
        };
        let content = self.read(file).unwrap_or_default();
        content.lines().filter(|line| line.ends_with("kB")).filter_map(size).collect()
    }

    pub fn parse<T: FromStr>(&self, file: &str) -> Option<T> {
        self.read(file).ok()?.parse().ok()
    }

    /// Writes to a file that exists, and that is in `sys/` or `proc/` once links are followed.
    pub fn write(&self, file: &str, value: &str) -> Result<()> {
        let path = self.path(file);
        let write = || {
            let real = path.canonicalize()?;
            if !real.starts_with(self.path("sys")) && !real.starts_with(self.path("proc")) {
                return Err(io::Error::other(format!("leads outside, to {}", real.display())));
            }
            let mut opened = File::options().write(true).truncate(true).open(real)?;
            // One call: the kernel would take the rest of a short write for a new value.
            opened.write(format!("{value}\n").as_bytes()).map(drop)
        };
        write().at(&path)
    }

    /// The names in a directory, with `cpu2` before `cpu10`; none if it cannot be read.
    pub fn list(&self, dir: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(dir)).into_iter().flatten().flatten();
        let mut names: Vec<String> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort_by_cached_key(|name| {
            let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
            (stem.to_string(), name[stem.len()..].parse::<u64>().ok())
        });
        names
    }

    /// The numbers of a directory's entries such as `node0` and `node8`.
    pub fn numbered(&self, dir: &str, stem: &str) -> Vec<u32> {
        self.list(dir).iter().filter_map(|name| name.strip_prefix(stem)?.parse().ok()).collect()
    }

    /// The paths that exist and match `pattern`, in which `*` matches within one part.
    pub fn glob(&self, pattern: &str) -> Vec<String> {
        self.glob_within(pattern, usize::MAX).unwrap_or_default()
    }

    /// `None` once `most` paths are tried: links in /sys lead in circles, so each further `*`
    /// multiplies them.
    pub(crate) fn glob_within(&self, pattern: &str, mut most: usize) -> Option<Vec<String>> {
        let mut paths = vec![String::new()];
        for part in pattern.split('/') {
            for dir in std::mem::take(&mut paths) {
                let mut names =
                    if part.contains('*') { self.list(&dir) } else { vec![part.into()] };
                most = most.checked_sub(names.len())?;
                names.retain(|name| matches(part, name));
                paths.extend(names.iter().map(|name| format!("{dir}/{name}")));
            }
        }
        Some(paths.iter().filter(|path| self.exists(path)).map(|path| path[1..].into()).collect())
    }
}

/// Whether `name` fits `pattern`, in which `*` stands for any text.
pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    let after = |text: &'_ str, piece: &str| text.find(piece).map(|at| at + piece.len());
    inner.is_some_and(|inner| {
        middle.split('*').try_fold(0, |at, piece| Some(at + after(&inner[at..], piece)?)).is_some()
    })
}
