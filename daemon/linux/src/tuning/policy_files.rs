//! Loads a policy: what it extends, the file itself, its drop-ins, then the overrides.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use numasteer_model::policy::{
    Document, Draft, Facts, LARGEST_FILE, Location, Policy, PolicyError, nearest, shipped,
};
use numasteer_model::tune::DropIn;

use super::{Root, TuningError, facts, names};

const MOST_FILES: usize = 256;
const LONGEST_CHAIN: usize = 32;

#[derive(Clone, Debug)]
pub struct Loaded {
    pub policy: Policy,
    /// The files read, by absolute path, in the order in which they count. Shipped policies
    /// are not among them.
    pub files: Vec<PathBuf>,
    /// Where drop-ins are looked for, whether or not it exists.
    pub drop_in_dir: Option<PathBuf>,
}

/// Whose files may be read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Writers {
    #[default]
    Anyone,
    /// Files that anybody but root or this user could change are refused.
    Trusted,
}

#[derive(Default)]
pub struct Loader {
    /// Dotted keys with YAML values.
    overrides: Vec<(String, String)>,
    writers: Writers,
    /// Each file that was looked for: good, bad or missing. After a failure, one of them has to
    /// change.
    pub sought: Vec<PathBuf>,
}

impl Loader {
    pub fn new(overrides: impl IntoIterator<Item = (String, String)>, writers: Writers) -> Self {
        Self { overrides: overrides.into_iter().collect(), writers, sought: Vec::new() }
    }

    /// `source` is a shipped policy's name or a path. `root` gives the facts that conditions
    /// test, and the names of the kernel's settings.
    pub fn load(&mut self, source: &str, root: &Root) -> Result<Loaded, TuningError> {
        let loaded = self.load_for(source, &facts::read(root)?)?;
        names::check(&loaded.policy.defaults, root)?;
        Ok(loaded)
    }

    /// For a host of which only these facts are known, such as a recorded one.
    pub fn load_for(&mut self, source: &str, facts: &Facts) -> Result<Loaded, PolicyError> {
        let mut reader = Reader {
            draft: Draft::new(facts),
            trusted_only: self.writers == Writers::Trusted,
            sought: &mut self.sought,
            files: Vec::new(),
            chain: Vec::new(),
            merged: 0,
        };
        reader.merge(source, Path::new(""), None)?;
        let drop_in_dir =
            shipped::text(source).is_none().then(|| absolute(source).with_extension("d"));
        if let Some(dir) = &drop_in_dir {
            reader.merge_drop_ins(dir)?;
        }
        let Reader { mut draft, files, .. } = reader;
        self.overrides.iter().try_for_each(|(key, value)| draft.set(key, value))?;
        Ok(Loaded { policy: draft.finish()?, files, drop_in_dir })
    }
}

struct Reader<'a> {
    draft: Draft<'a>,
    trusted_only: bool,
    sought: &'a mut Vec<PathBuf>,
    files: Vec<PathBuf>,
    /// The files that are being extended, outermost first, with links resolved.
    chain: Vec<PathBuf>,
    merged: usize,
}

impl Reader<'_> {
    fn merge(
        &mut self,
        source: &str,
        dir: &Path,
        at: Option<&Location>,
    ) -> Result<(), PolicyError> {
        let fail = |message| PolicyError { message, at: at.cloned() };
        if let Some(text) = shipped::text(source) {
            return self.merge_document(&Document::parse(source, text)?, dir);
        }
        let path = dir.join(source);
        self.sought.push(absolute(&path));
        if path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            let hint = match nearest(source, shipped::names()) {
                Some(name) => format!("did you mean `{name}`?"),
                None => format!("those are {}", shipped::names().collect::<Vec<_>>().join(", ")),
            };
            return Err(fail(format!(
                "{}: no such file or shipped policy; {hint}",
                path.display()
            )));
        }
        self.merge_file(&path, at, false)
    }

    fn merge_drop_ins(&mut self, dir: &Path) -> Result<(), PolicyError> {
        let fail = |error: io::Error| PolicyError::new(format!("{}: {error}", dir.display()));
        if !dir.is_dir() {
            return Ok(());
        }
        if self.trusted_only {
            // Here even a sticky directory lets others add to the policy.
            let entry = dir.metadata().map_err(fail)?;
            check_path(dir).and_then(|()| check_writers(dir, &entry)).map_err(fail)?;
        }
        let entries = fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let mut paths: Vec<PathBuf> = entries.map_err(fail)?.iter().map(|e| e.path()).collect();
        paths.retain(|path| {
            let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes()[0] == b'.');
            !hidden && path.extension().is_some_and(|end| end == "yaml" || end == "yml")
        });
        paths.sort();
        paths.iter().try_for_each(|path| self.merge_file(path, None, true))
    }

    fn merge_file(
        &mut self,
        path: &Path,
        at: Option<&Location>,
        is_drop_in: bool,
    ) -> Result<(), PolicyError> {
        let name = path.display().to_string();
        let fail = |why: &dyn std::fmt::Display| PolicyError {
            message: format!("{name}: {why}"),
            at: at.cloned(),
        };
        let real = path.canonicalize().unwrap_or_else(|_| path.into());
        if let Some(start) = self.chain.iter().position(|outer| *outer == real) {
            let cycle = self.chain[start..].iter().chain([&real]).map(|p| p.display().to_string());
            return Err(fail(&format!(
                "an `extends` cycle: {}",
                cycle.collect::<Vec<_>>().join(" -> ")
            )));
        }
        self.merged += 1;
        if self.merged > MOST_FILES || self.chain.len() > LONGEST_CHAIN {
            return Err(fail(&"the policy is made of too many files"));
        }
        let text = self.read(path).map_err(|error| fail(&error))?;
        let text = is_drop_in.then(|| self.rest_of_tuned(&text)).flatten().unwrap_or(text);
        let document = Document::parse(&name, &text)?;
        // A file that is being rewritten is empty for a moment; a drop-in may be commented out.
        if document.is_empty() && (!is_drop_in || text.trim().is_empty()) {
            return Err(fail(&"the file is empty; a policy that sets nothing says `version: 1`"));
        }
        self.chain.push(real);
        self.merge_document(&document, path.parent().unwrap_or(Path::new("")))?;
        self.chain.pop();
        self.files.push(absolute(path));
        Ok(())
    }

    /// If `tune` wrote this text, the same without the keys that the operator has set in earlier
    /// files, which a drop-in would otherwise hide.
    fn rest_of_tuned(&self, text: &str) -> Option<String> {
        let tuned = DropIn::parse(text).ok().filter(|it| !it.entries.is_empty())?;
        Some(tuned.left_by(&self.draft.clone().finish().ok()?).text())
    }

    fn merge_document(&mut self, document: &Document, dir: &Path) -> Result<(), PolicyError> {
        for (parent, at) in document.extends()? {
            self.merge(&parent, dir, Some(&at))?;
        }
        self.draft.merge(document)
    }

    fn read(&self, path: &Path) -> io::Result<String> {
        // A daemon must not wait on a pipe; `check <(…)` may.
        let flags = if self.trusted_only { libc::O_NONBLOCK } else { 0 };
        let file = File::options().read(true).custom_flags(flags).open(path)?;
        if self.trusted_only {
            let opened = file.metadata()?;
            if !opened.is_file() {
                return Err(io::Error::other("not a regular file"));
            }
            check_writers(path, &opened).and_then(|()| check_path(path))?;
        }
        let mut bytes = Vec::new();
        file.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > LARGEST_FILE {
            return Err(io::Error::other("a policy may be at most 1 MiB long"));
        }
        decode(bytes)
    }
}

/// UTF-8, or the UTF-16 with a byte order mark that Windows tools write.
fn decode(bytes: Vec<u8>) -> io::Result<String> {
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            return String::from_utf8(bytes).map_err(|error| {
                let good = &error.as_bytes()[..error.utf8_error().valid_up_to()];
                let line = good.split(|byte| *byte == b'\n').count();
                io::Error::other(format!("line {line} is not UTF-8 text"))
            });
        }
    };
    let units: Vec<u16> = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect();
    String::from_utf16(&units).map_err(io::Error::other)
}

fn absolute(path: impl AsRef<Path>) -> PathBuf {
    std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().into())
}

/// Whoever can write a directory on the way to a file, or owns a link there, can swap the file.
pub fn check_path(path: &Path) -> io::Result<()> {
    const STICKY: u32 = 0o1000;
    for step in absolute(path).ancestors() {
        let entry = step.symlink_metadata()?;
        if entry.is_symlink() {
            check_owner(step, &entry)?;
            // The link resolves, or the file could not have been opened, so this ends.
            step.metadata()?;
            check_path(&step.parent().unwrap_or(step).join(step.read_link()?))?;
        } else if entry.is_dir() && entry.mode() & STICKY != 0 {
            check_owner(step, &entry)?;
        } else {
            check_writers(step, &entry)?;
        }
    }
    Ok(())
}

fn check_owner(path: &Path, entry: &Metadata) -> io::Result<()> {
    if entry.uid() == 0 || entry.uid() == nix::unistd::geteuid().as_raw() {
        return Ok(());
    }
    Err(untrusted(path, &format!("belongs to user {}", entry.uid())))
}

pub(super) fn check_writers(path: &Path, entry: &Metadata) -> io::Result<()> {
    check_owner(path, entry)?;
    if entry.mode() & 0o002 != 0 {
        Err(untrusted(path, "is writable by everyone (chmod o-w mends it)"))
    } else if entry.mode() & 0o020 != 0 && !is_private_group(entry.gid()) {
        Err(untrusted(path, "is writable by its group (chmod g-w mends it)"))
    } else {
        Ok(())
    }
}

/// Whether the group is an ordinary user's own, as it is where the umask is 002.
fn is_private_group(gid: u32) -> bool {
    use nix::unistd::{Group, User, geteuid};
    match (User::from_uid(geteuid()), Group::from_gid(gid.into())) {
        (Ok(Some(user)), Ok(Some(group))) => {
            !user.uid.is_root() && group.name == user.name && group.mem.is_empty()
        }
        _ => false,
    }
}

fn untrusted(path: &Path, why: &str) -> io::Error {
    let why = format!("refused, because others could change it: {} {why}", path.display());
    io::Error::new(ErrorKind::PermissionDenied, why)
}
