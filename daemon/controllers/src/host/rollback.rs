//! Puts back what the journal records, newest first.

use std::io::ErrorKind;
use std::path::PathBuf;

use numasteer_linux::Result;
use numasteer_linux::tuning::{Root, pool};
use numasteer_model::Bytes;
use numasteer_model::host::hugepages::{self, total};
use numasteer_model::host::journal::{Entry, PageCounts, PoolEntry};
use numasteer_model::host::report::{RollbackReport, Undone};

use super::files;
use super::journal::{Locked, STALE};
use super::survey::shown;

const CHANGED_SINCE: &str = "something else changed it after numasteer did";

/// A server that could not start again without a huge page pool.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolUser {
    pub data_dir: PathBuf,
    pub page_size: Bytes,
    /// False if its setting of `huge_pages` could not be read.
    pub is_certain: bool,
}

enum Outcome {
    AlreadyOriginal,
    Restored(Undone),
    LeftAlone(Undone),
    /// Left alone for now, and so still on record.
    Kept(Undone),
    Failed(Undone),
}

pub(super) fn run(root: &Root, mut locked: Locked, users: &[PoolUser]) -> Result<RollbackReport> {
    let mut report = RollbackReport::default();
    report.notes.extend(locked.was_stale.then(|| STALE.into()));
    let user_of = |entry: &PoolEntry| {
        let has_grown = entry.written_total > total(&entry.original);
        users.iter().find(|user| has_grown && user.page_size == entry.page_size)
    };
    // A pool may be part way back when we are killed, and must still count as ours then.
    for entry in locked.journal.pools.iter_mut().filter(|entry| user_of(entry).is_none()) {
        entry.pending = entry.accounts_for(total(&pool::read(root, entry.page_size).pages));
    }
    // A full disk must not stop a rollback.
    let _ = locked.save();
    let journal = &mut locked.journal;
    journal.pools.retain(|entry| note(&mut report, restore_pool(root, entry, user_of(entry))));
    // Some settings give way only after another has: an energy preference after its governor.
    let mut first_try = RollbackReport::default();
    journal.settings.reverse();
    journal.settings.retain(|entry| note(&mut first_try, restore(root, entry, false)));
    report.restored.extend(first_try.restored);
    report.left_alone.extend(first_try.left_alone);
    journal.settings.retain(|entry| note(&mut report, restore(root, entry, true)));
    journal.settings.reverse();
    journal.immovable.clear();
    if let Err(error) = locked.save() {
        report.notes.push(format!("the journal still lists what was restored: {error}"));
    }
    report.failed.extend(locked.loss.map(Undone::lost));
    Ok(report)
}

/// Whether the entry stays in the journal.
fn note(report: &mut RollbackReport, outcome: Outcome) -> bool {
    let stays = matches!(outcome, Outcome::Failed(_) | Outcome::Kept(_));
    match outcome {
        Outcome::AlreadyOriginal => {}
        Outcome::Restored(row) => report.restored.push(row),
        Outcome::LeftAlone(row) | Outcome::Kept(row) => report.left_alone.push(row),
        Outcome::Failed(row) => report.failed.push(row),
    }
    stays
}

fn restore(root: &Root, entry: &Entry, is_last_try: bool) -> Outcome {
    let found = files::state(root, &entry.written.path);
    let row = |note: Option<String>| Undone {
        key: entry.key.clone(),
        found: found.as_ref().ok().map(|found| shown(entry, found)),
        original: shown(entry, &entry.original),
        note,
    };
    let failed = |error: &numasteer_linux::Error| {
        let why = files::missing_permission(root, &entry.original.path, error);
        Outcome::Failed(row(why.or_else(|| Some(error.to_string()))))
    };
    match &found {
        Ok(found) if found.is(&entry.original) => Outcome::AlreadyOriginal,
        Ok(found) if !entry.accounts_for(found) => {
            Outcome::LeftAlone(row(Some(CHANGED_SINCE.into())))
        }
        Ok(_) => match files::put(root, &entry.original) {
            Ok(()) => Outcome::Restored(row(None)),
            Err(error) => failed(&error),
        },
        // An unmounted debugfs hides its knobs, but they keep their values.
        Err(error)
            if error.kind() == ErrorKind::NotFound
                && is_last_try
                && !entry.written.path.starts_with(files::DEBUGFS) =>
        {
            Outcome::LeftAlone(row(Some("it no longer exists".into())))
        }
        Err(error) => failed(error),
    }
}

fn restore_pool(root: &Root, entry: &PoolEntry, user: Option<&PoolUser>) -> Outcome {
    let found = pool::read(root, entry.page_size).pages;
    let by_node = |counts: &PageCounts| {
        counts.iter().map(|(node, pages)| format!("N{node}={pages}")).collect::<Vec<_>>().join(" ")
    };
    let row = |note: Option<String>| Undone {
        key: hugepages::key(entry.page_size),
        found: Some(by_node(&found)),
        original: by_node(&entry.original),
        note,
    };
    if found == entry.original {
        return Outcome::AlreadyOriginal;
    } else if !entry.accounts_for(total(&found)) {
        return Outcome::LeftAlone(row(Some(CHANGED_SINCE.into())));
    } else if let Some(PoolUser { data_dir, is_certain, .. }) = user {
        return Outcome::Kept(row(Some(format!(
            "the pool stays, because the server in {} {} huge_pages = on and could not start \
             without it. Set that to try, and roll back again. A reboot also ends the pool",
            data_dir.display(),
            if *is_certain { "has" } else { "may have" },
        ))));
    }
    if let Err(error) = pool::resize(root, entry.page_size, &entry.original) {
        return Outcome::Failed(row(Some(error.to_string())));
    }
    let in_use = pool::read(root, entry.page_size).surplus;
    Outcome::Restored(row((in_use > 0).then(|| {
        format!("{in_use} pages are in use, and go back to the kernel when their server stops")
    })))
}
