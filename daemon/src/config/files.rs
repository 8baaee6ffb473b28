//! Noticing that the policy files have changed, and that their writer has finished.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use numasteer_controllers::threads::lock;

/// Not every write is followed by a close: `truncate(2)` is one that is not.
const LONGEST_WRITE: Duration = Duration::from_secs(60);

/// The files that a policy was read from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sources {
    pub files: Vec<PathBuf>,
    pub drop_in_dir: Option<PathBuf>,
}

/// Differs once any of the files is written, replaced, added or removed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fingerprint(BTreeMap<PathBuf, Option<(u64, u64, i64, i64)>>);

impl Sources {
    fn paths(&self) -> BTreeSet<PathBuf> {
        let drop_ins = self.drop_in_dir.iter().flat_map(fs::read_dir).flatten().flatten();
        let named = self.files.iter().cloned().chain(drop_ins.map(|entry| entry.path()));
        named.flat_map(|path| [path.canonicalize().ok(), Some(path)]).flatten().collect()
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let stamp = |path: PathBuf| {
            let about = path.metadata().ok();
            (path, about.map(|it| (it.ino(), it.size(), it.ctime(), it.ctime_nsec())))
        };
        Fingerprint(self.paths().into_iter().map(stamp).collect())
    }
}

/// Watches directories, because editors replace a file rather than write it.
pub struct FileWatch {
    watcher: RecommendedWatcher,
    dirs: BTreeSet<PathBuf>,
    /// Files that were written to and not yet closed.
    open: Arc<Mutex<BTreeMap<PathBuf, Instant>>>,
}

impl FileWatch {
    pub fn new(wake: impl Fn() + Send + 'static) -> notify::Result<Self> {
        let open = Arc::<Mutex<BTreeMap<_, _>>>::default();
        let noted = open.clone();
        let handler = move |event: notify::Result<Event>| {
            if event.is_ok_and(|event| note(event, &mut lock(&noted))) {
                wake();
            }
        };
        Ok(Self { watcher: notify::recommended_watcher(handler)?, dirs: BTreeSet::new(), open })
    }

    pub fn follow(&mut self, sources: &Sources) {
        let parents =
            sources.paths().into_iter().filter_map(|path| path.parent().map(Path::to_owned));
        let dirs: BTreeSet<PathBuf> = parents.chain(sources.drop_in_dir.clone()).collect();
        for gone in self.dirs.difference(&dirs) {
            let _ = self.watcher.unwatch(gone);
        }
        // Every time, since a directory may have been made, or replaced, in the meantime.
        for dir in &dirs {
            let _ = self.watcher.watch(dir, RecursiveMode::NonRecursive);
        }
        self.dirs = dirs;
    }

    /// The first half of a policy can be a valid policy, so its end is waited for.
    pub fn is_being_written(&self, sources: &Sources) -> bool {
        let is_swap_file = |path: &Path| path.extension().is_some_and(|end| end == "swp");
        let paths = sources.paths();
        let mut open = lock(&self.open);
        open.retain(|_, written| written.elapsed() < LONGEST_WRITE);
        open.keys().any(|path| paths.contains(path) && !is_swap_file(path))
    }
}

/// Whether the event may have completed a change.
fn note(event: Event, open: &mut BTreeMap<PathBuf, Instant>) -> bool {
    match event.kind {
        EventKind::Modify(ModifyKind::Data(_)) => {
            open.extend(event.paths.into_iter().map(|path| (path, Instant::now())));
            false
        }
        EventKind::Access(AccessKind::Close(AccessMode::Write))
        | EventKind::Modify(ModifyKind::Name(_))
        | EventKind::Remove(_) => {
            open.retain(|path, _| !event.paths.contains(path));
            true
        }
        EventKind::Access(_) => false,
        _ => true,
    }
}
